-- Whether this transaction is the work that a request showed.

-- Every way in which it goes beyond the request, as pgguard.approval_difference() gives them.
-- `relations` are the tables that the journal has whole. `work` is null if it has the request's digest.
-- `is_same_job` is false if its statements have values that make it other work. Rows take the longest
-- to compare, so they are left out where the counts or the statements have already said enough.
CREATE OR REPLACE FUNCTION pgguard.approval_compare(
    r pgguard.approval_requests, work text, relations oid[], changes jsonb, destroyed jsonb,
    OUT differences jsonb, OUT is_same_job boolean
) LANGUAGE plpgsql STABLE
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_nestloop = off SET jit = off
SET quote_all_identifiers = off SET TimeZone = 'UTC' SET DateStyle = ISO SET array_nulls = on SET work_mem = '32MB' AS $$
DECLARE
    moved constant numrange := pgguard.journal_time_since(
        coalesce((r.binding ->> 'began')::timestamptz, r.created_at),
        coalesce((r.binding ->> 'ended')::timestamptz, r.created_at));
    any_rows constant boolean := coalesce(r.up_to, r.batches_up_to) IS NOT NULL;
    -- Statements that hold a value of the trial's, which the server has now made anew.
    is_stale constant boolean := work IS NULL AND r.binding @> '{"reads_back": true}';
    bound constant text[] := ARRAY(SELECT name FROM jsonb_object_keys(changes) AS name WHERE r.binding -> 'tables' ? name);
    excess constant text := pgguard.approval_excess(r, changes, destroyed);
    is_settled boolean;
    texts record;
    effect record;
    shows_all boolean;
    other_values bigint;
    words text[];
BEGIN
    SELECT * INTO texts FROM pgguard.approval_text_differences(
        CASE WHEN work IS NOT NULL THEN r.work END, work, moved);
    SELECT '[]'::jsonb AS differences, 0::bigint AS new_keys, 0::bigint AS gains INTO effect;
    is_settled := CASE WHEN work IS NULL THEN excess IS NOT NULL AND (
        SELECT sum(changed) FROM pgguard.rows_by_action(changes)
    ) > 2 * (SELECT sum(changed) FROM pgguard.rows_by_action(r.changes))
    ELSE excess IS NOT NULL OR NOT (texts.is_aligned OR r.any_values) END;
    IF bound <> '{}' AND is_settled IS NOT TRUE AND (NOT any_rows OR is_stale OR r.up_to IS NOT NULL AND texts.was <> '{}') THEN
        SELECT * INTO effect
        FROM pgguard.approval_row_differences(relations, r.binding, r.cells, moved, texts.was, texts.became);
    END IF;
    differences := to_jsonb(ARRAY(
        SELECT d FROM jsonb_array_elements(effect.differences) AS d
        WHERE is_stale AND d ->> 'kind' = 'reference'
            OR NOT any_rows AND (NOT r.any_values OR d ->> 'kind' IN ('row', 'column'))
        LIMIT 20
    ));

    words := ARRAY(
        SELECT format('its rows in %s can no longer be compared with the request''s', name)
        FROM unnest(bound) AS wanted (name) LEFT JOIN pgguard.approval_tables(relations) AS t USING (name)
        WHERE NOT any_rows AND (t.relation IS NULL OR EXISTS (
            SELECT FROM pgguard.journal_layout(t.relation) AS l, unnest(t.hidden) AS place
            WHERE r.binding #>> ARRAY['tables', name, l.columns[place], 'is'] IS DISTINCT FROM 'hidden'
        ))
    ) || excess;

    -- Only then can the rows vouch for whatever differs in the text.
    shows_all := NOT any_rows AND texts.is_plain AND changes - bound = '{}';
    other_values := cardinality(texts.was) - effect.new_keys - CASE WHEN shows_all THEN effect.gains ELSE 0 END;
    is_same_job := true;
    IF work IS NOT NULL THEN
        is_same_job := false;
        IF (texts.same_scope OR shows_all AND texts.same_role) IS NOT TRUE THEN
            words := words || 'it runs in another scope'::text;
        ELSIF r.batches_up_to IS NOT NULL OR r.any_values AND shows_all THEN
            is_same_job := true;
        ELSIF NOT texts.is_aligned THEN
            words := words || 'it has another number of statements or of values'::text;
        ELSIF other_values > 0 THEN
            words := words || format('its statements differ in %s of their values', other_values);
        ELSIF NOT (texts.same_copies OR shows_all) THEN
            words := words || 'it copies other data'::text;
        ELSE
            -- In another scope or with other data, only the same effect makes it the same job.
            is_same_job := texts.same_scope AND texts.same_copies OR differences = '[]' AND NOT is_settled;
        END IF;
    END IF;
    differences := differences || to_jsonb(ARRAY(
        SELECT jsonb_build_object('kind', 'work', 'words', each) FROM unnest(words) AS each WHERE each IS NOT NULL));
END $$;

-- This principal's live requests for the same statements with other values, nearest first.
CREATE OR REPLACE FUNCTION pgguard.similar_requests(work text, but_for text) RETURNS SETOF text
LANGUAGE plpgsql STABLE
SET plan_cache_mode = force_generic_plan SET jit = off SET TimeZone = 'UTC' SET DateStyle = ISO SET array_nulls = on AS $$
DECLARE
    wanted constant text := pgguard.approval_shape(work);
    ids constant text[] := ARRAY(
        SELECT id FROM pgguard.approval_requests
        WHERE login = session_user::text AND replaced_by IS NULL AND expires_at > statement_timestamp()
            AND shape = wanted AND digest <> but_for AND pgguard.is_own(principal)
        ORDER BY batches_up_to IS NULL, created_at DESC LIMIT 100
    );
BEGIN
    IF cardinality(ids) <= 3 THEN
        RETURN QUERY SELECT unnest(ids);
        RETURN;
    END IF;
    -- Each that is tried costs a pass over the transaction's rows.
    RETURN QUERY
    SELECT r.id COLLATE "default" FROM pgguard.approval_requests AS r,
        pgguard.approval_text_differences(r.work, similar_requests.work, '(,)') AS t
    WHERE r.id = ANY (ids)
    ORDER BY t.same_scope DESC, r.batches_up_to IS NULL, t.is_aligned DESC, cardinality(t.was), r.created_at DESC
    LIMIT 3;
END $$;
