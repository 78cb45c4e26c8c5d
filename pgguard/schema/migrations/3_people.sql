-- What version 3 of the stored format adds for people who sign in to the console by OpenID.

CREATE TABLE pgguard.approver_people (
    kind text COLLATE "C" CHECK (kind IN ('email', 'group')),
    name text COLLATE "C",  -- an address is in lower case
    added_by text NOT NULL,
    added_at timestamptz NOT NULL,
    PRIMARY KEY (kind, name)
);
