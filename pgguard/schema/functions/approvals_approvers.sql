-- What approvers call. Each function checks the caller itself.

-- A request's differences as sentences. An example is left out unless the caller can read its table.
CREATE OR REPLACE FUNCTION pgguard.visible_differences(differences jsonb) RETURNS text[]
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN ARRAY(
        SELECT concat(upper(left(d ->> 'words', 1)), substr(d ->> 'words', 2), (
            SELECT ', such as ' || (d ->> 'example')
            FROM pg_class AS c JOIN pg_namespace AS n ON n.oid = c.relnamespace
            WHERE d ? 'example' AND format('%I.%I', n.nspname, c.relname) = d ->> 'table'
                AND pgguard.journal_hidden(c.oid, (pgguard.journal_layout(c.oid)).columns) = '{}'
        ), '.')
        FROM jsonb_path_query(differences, 'strict $[*] ? (@.words.type() == "string")', '{}', true) AS d
        LIMIT 20
    );
END $$;

-- The tables that a request binds by their counts alone, and as table.column what is hidden in the others.
CREATE OR REPLACE FUNCTION pgguard.unbound_in(changes jsonb, binding jsonb) RETURNS text[]
LANGUAGE sql STABLE
RETURN ARRAY(
    SELECT name FROM jsonb_object_keys(changes) AS name WHERE binding #> ARRAY['tables', name] IS NULL
    UNION ALL
    SELECT t.key || '.' || c.key FROM jsonb_each(binding -> 'tables') AS t, jsonb_each(t.value) AS c
    WHERE c.value ->> 'is' = 'hidden'
    ORDER BY 1
);

-- As table.column, where a request lets any value stand in a new row, or in any row if it is ignored.
CREATE OR REPLACE FUNCTION pgguard.free_in(binding jsonb) RETURNS text[]
LANGUAGE sql STABLE
RETURN ARRAY(
    SELECT t.key || '.' || c.key FROM jsonb_each(binding -> 'tables') AS t, jsonb_each(t.value) AS c
    WHERE c.value ->> 'is' IN ('ignored', 'generated', 'key') OR c.value ? 'parent'
    ORDER BY 1
);

-- Newest first. A null argument selects everything. `before` is the id that ended the last page.
CREATE OR REPLACE FUNCTION pgguard.list_approvals(
    only_id text, statuses text[], only_login text, before text, most int
) RETURNS TABLE (
    id text, status text, login text, application text,
    created_at timestamptz, expires_at timestamptz,
    reasons jsonb, changes jsonb, destroyed jsonb,
    approved boolean, decided_by text, decided_at timestamptz, note text, up_to bigint,
    applied_at timestamptz, receipt_id text, replaced_by text, losses jsonb,
    unbound text[], may_differ text[], replayable boolean, why_not_replayable text,
    follows text, differences text[], any_values boolean, batches_up_to bigint, batch_rows bigint,
    reason text, applier text, withdrawn_at timestamptz, failed_at timestamptz, failure text,
    principal jsonb, undone_at timestamptz, undone_by text, is_partly_undone boolean
) LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_custom_plan AS $$
DECLARE
    edge constant timestamptz :=
        (SELECT r.created_at FROM pgguard.approval_requests AS r WHERE r.id = before);
BEGIN
    PERFORM pgguard.require_approver();
    RETURN QUERY
    SELECT r.id, s.status, r.login, r.application, r.created_at, r.expires_at,
        r.reasons, r.changes, r.destroyed, r.approved, r.decided_by, r.decided_at, r.note, r.up_to,
        CASE s.status WHEN 'applied' THEN u.used_at END,
        CASE s.status WHEN 'applied' THEN u.receipt_id END,
        r.replaced_by, r.losses,
        pgguard.unbound_in(r.changes, r.binding), pgguard.free_in(r.binding), r.replayable, r.why_not_replayable,
        r.follows, pgguard.visible_differences(r.differences), r.any_values, r.batches_up_to,
        coalesce((
            SELECT b.total::bigint FROM pgguard.approval_batches AS b WHERE b.request = r.id
            ORDER BY b.number DESC LIMIT 1
        ), 0),
        r.reason, r.applier, p.withdrawn_at,
        CASE s.status WHEN 'failed' THEN p.failed_at END, CASE s.status WHEN 'failed' THEN p.failure END,
        r.principal, undo.recorded_at, undo.actor COLLATE "default", undo.is_partial IS TRUE
    FROM pgguard.approval_requests AS r
    LEFT JOIN pgguard.approval_progress AS p ON p.request = r.id
    LEFT JOIN pgguard.approval_uses AS u USING (ticket)
    CROSS JOIN pgguard.approval_status(r, u.request) AS s (status)
    LEFT JOIN LATERAL (
        SELECT j.recorded_at, coalesce(j.receipt ->> 'by', j.login) AS actor,
            w.undone_by IS NULL OR r.batches_up_to IS NOT NULL AS is_partial
        FROM pgguard.journal_transactions AS w JOIN pgguard.journal_transactions AS j ON j.holder = ANY (
            CASE WHEN w.undone_by IS NULL THEN ARRAY(SELECT part.undo FROM pgguard.journal_parts_in_force(w.holder) AS part)
            ELSE ARRAY[w.undone_by] END)
        WHERE w.receipt_id = u.receipt_id AND w.login = r.login AND s.status = 'applied'
        ORDER BY j.recorded_at DESC LIMIT 1
    ) AS undo ON true
    WHERE (only_id IS NULL OR r.id = only_id)
        AND (only_login IS NULL OR r.login = only_login)
        AND (before IS NULL OR (r.created_at, r.id) < (edge, before))
        AND (statuses IS NULL OR s.status = ANY (statuses))
        AND (statuses IS DISTINCT FROM '{pending}' OR (r.approved IS NULL AND r.expires_at > now()))
    ORDER BY r.created_at DESC, r.id DESC
    LIMIT most;
END $$;

-- The strings in a JSON list. An agent can store a sample of any shape.
CREATE OR REPLACE FUNCTION pgguard.sample_names(list jsonb) RETURNS text[]
LANGUAGE sql IMMUTABLE
RETURN ARRAY(SELECT jsonb_array_elements_text(
    jsonb_path_query_array(list, 'strict $[*] ? (@.type() == "string")', '{}', true)
));

-- What pgguard.journal_sample() gave the agent's session, less what the approver may not read.
CREATE OR REPLACE FUNCTION pgguard.visible_sample(sample jsonb) RETURNS SETOF jsonb
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    t jsonb;
    names text[];
    hidden text[];
    relation oid;
BEGIN
    FOR t IN
        SELECT jsonb_path_query(sample, 'strict $[*] ? (@.table.type() == "string")', '{}', true)
        LIMIT 100
    LOOP
        names := (pgguard.sample_names(t -> 'columns'))[:1600];
        relation := (
            SELECT c.oid FROM pg_class AS c JOIN pg_namespace AS n ON n.oid = c.relnamespace
            WHERE format('%I.%I', n.nspname, c.relname) = t ->> 'table'
        );
        hidden := pgguard.sample_names(t -> 'hidden') || ARRAY(
            SELECT names[place] FROM unnest(pgguard.journal_hidden(relation, names)) AS place
        );
        RETURN NEXT jsonb_build_object(
            'table', t -> 'table', 'columns', names, 'key', pgguard.sample_names(t -> 'key'),
            'hidden', hidden,
            'rows', ARRAY(
                SELECT (
                    SELECT jsonb_object_agg(side, (
                        SELECT coalesce(jsonb_object_agg(name, change -> side ->> name), '{}')
                        FROM unnest(names) AS name WHERE change -> side ? name AND name <> ALL (hidden)
                    ))
                    FROM unnest('{before,after}'::text[]) AS side
                    WHERE jsonb_typeof(change -> side) = 'object'
                ) || jsonb_build_object('inside', (
                    SELECT jsonb_object_agg(name, change -> 'inside' -> name)
                    FROM unnest(names) AS name WHERE change -> 'inside' ? name AND name <> ALL (hidden)
                ))
                FROM jsonb_path_query(t, 'strict $.rows[*]', '{}', true) AS change
                LIMIT 20
            ),
            'summary', ARRAY(
                SELECT item || jsonb_build_object('groups', ARRAY(
                    -- Which row it is would tell of a hidden key.
                    SELECT CASE WHEN pgguard.sample_names(t -> 'key') && hidden THEN each - 'key' ELSE each END
                    FROM jsonb_path_query(item, 'strict $.groups[*] ? (@.type() == "object")', '{}', true) AS each
                    LIMIT 6
                ))
                FROM jsonb_path_query(t, 'strict $.summary[*] ? (@.type() == "object")', '{}', true) AS item
                WHERE item ->> 'column' = ANY (names) AND item ->> 'column' <> ALL (hidden)
                LIMIT 4800
            )
        );
    END LOOP;
END $$;

CREATE OR REPLACE FUNCTION pgguard.read_approval(id text)
RETURNS TABLE (work text, ignored text, sample jsonb)
LANGUAGE plpgsql ROWS 1 SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM pgguard.require_approver();
    RETURN QUERY
    SELECT r.work, r.ignored, to_jsonb(ARRAY(SELECT pgguard.visible_sample(r.sample)))
    FROM pgguard.approval_requests AS r WHERE r.id = read_approval.id;
END $$;

-- The row's lock makes the second of two people see the first one's decision.
CREATE OR REPLACE FUNCTION pgguard.decide_approval(
    id text, approve boolean, note text, up_to bigint,
    any_values boolean DEFAULT false, batches_up_to bigint DEFAULT NULL
) RETURNS void LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    r pgguard.approval_requests;
    status text;
    shown numeric;
    loosenings constant int := num_nonnulls(up_to, nullif(any_values, false), batches_up_to);
BEGIN
    PERFORM pgguard.require_approver(), pgguard.require_read_committed();
    IF approve IS NULL OR length(note) > 2000 OR loosenings > approve::int THEN
        RAISE invalid_parameter_value USING MESSAGE =
            'a decision is yes or no, with a note of at most 2,000 characters, and only if yes with one'
            ' of up_to, any_values and batches_up_to';
    END IF;

    SELECT * INTO r FROM pgguard.approval_requests AS q WHERE q.id = decide_approval.id FOR UPDATE;
    IF NOT FOUND THEN
        RAISE no_data_found USING MESSAGE = format('there is no request %s in this database', id);
    ELSIF r.login = session_user::text OR pgguard.is_actor(r.principal ->> 'subject') THEN
        RAISE insufficient_privilege USING
            MESSAGE = 'nobody decides their own request: ask another approver';
    ELSIF r.approved IS NOT NULL THEN
        RAISE object_not_in_prerequisite_state USING MESSAGE = format(
            '%s has already %s this request',
            r.decided_by, CASE WHEN r.approved THEN 'approved' ELSE 'denied' END
        );
    END IF;
    status := (SELECT a.status FROM pgguard.approval(id) AS a);
    IF status <> 'pending' THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = format('this request is %s, so there is nothing to decide', status);
    END IF;
    SELECT coalesce(CASE WHEN up_to IS NULL THEN sum(t.changed) ELSE max(t.changed) END, 0) INTO shown
    FROM pgguard.rows_by_action(r.changes) AS t;
    IF coalesce(up_to, batches_up_to) < shown THEN
        RAISE invalid_parameter_value USING MESSAGE = format(
            'the work already changes %s rows %s, so it could not commit under a limit of %s: raise the'
            ' limit, or deny the request',
            shown, CASE WHEN up_to IS NULL THEN 'in all' ELSE 'in one table' END, coalesce(up_to, batches_up_to)
        );
    ELSIF batches_up_to IS NOT NULL AND r.shape IS NULL THEN
        RAISE object_not_in_prerequisite_state USING MESSAGE =
            'this request cannot be approved for batches, because the ledger cannot tell its statements from their values';
    END IF;

    UPDATE pgguard.approval_requests AS q
    SET approved = approve, decided_by = pgguard.actor(), decided_at = clock_timestamp(),
        note = nullif(decide_approval.note, ''), up_to = decide_approval.up_to,
        any_values = decide_approval.any_values IS TRUE, batches_up_to = decide_approval.batches_up_to
    WHERE q.id = r.id;
    UPDATE pgguard.approval_progress SET is_due = true
    WHERE request = r.id AND approve AND r.applier = 'pgguard';
END $$;

-- For approvers, and for a monitoring role, which learns nothing else.
CREATE OR REPLACE FUNCTION pgguard.approvals_waiting(OUT requests bigint, OUT oldest_seconds float8)
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF NOT pg_has_role(session_user, 'pg_read_all_stats', 'USAGE') THEN
        PERFORM pgguard.require_approver();
    END IF;
    SELECT count(*), coalesce(extract(epoch FROM clock_timestamp() - min(r.created_at)), 0)
    INTO requests, oldest_seconds
    FROM pgguard.approval_requests AS r LEFT JOIN pgguard.approval_uses AS u USING (ticket)
    WHERE r.approved IS NULL AND r.expires_at > now()
        AND pgguard.approval_status(r, u.request) = 'pending';
END $$;

CREATE OR REPLACE FUNCTION pgguard.list_approvers() RETURNS SETOF pgguard.approvers
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF NOT pg_has_role(session_user, current_user, 'USAGE') THEN  -- not the ledger's owner
        PERFORM pgguard.require_approver();
    END IF;
    RETURN QUERY SELECT * FROM pgguard.approvers ORDER BY name;
END $$;

-- Only the record: the stop switch itself runs with the caller's own privileges.
CREATE OR REPLACE FUNCTION pgguard.record_agent_action(login text, action text, note text)
RETURNS void LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM pgguard.require_approver(), pgguard.check_size('role name', login, 1024);
    IF length(note) > 2000 THEN
        RAISE invalid_parameter_value USING MESSAGE = 'a note holds at most 2,000 characters';
    END IF;
    INSERT INTO pgguard.agent_actions
    VALUES (login, action, nullif(note, ''), pgguard.actor(), clock_timestamp());
END $$;

CREATE OR REPLACE FUNCTION pgguard.list_agent_actions() RETURNS SETOF pgguard.agent_actions
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM pgguard.require_approver();
    RETURN QUERY SELECT * FROM pgguard.agent_actions;
END $$;
