-- What version 3 of the stored format adds for tokens' subjects.

-- Each use of the stop switch on one. The latest is in force.
CREATE TABLE pgguard.subject_actions (
    subject text COLLATE "C",
    done_at timestamptz,
    action text NOT NULL CHECK (action IN ('pause', 'resume')),
    note text,
    done_by text NOT NULL,
    PRIMARY KEY (subject, done_at)
);
