-- Brings the steps and summaries of the runs in `touched` up to date. `live` has the writers that live.

-- Ids are random and times are not, so a bound on time lets a scan pass over most of a large store.
SET VARIABLE since_ns = (SELECT min(start_ns) FROM internal.spans WHERE run_id IN (FROM touched));

CREATE OR REPLACE TEMP TABLE scope AS
SELECT
    rowid AS row, run_id, trace_id, span_id, start_ns, end_ns, writer, is_local, kind, part, seq,
    step, http_status, input_tokens, output_tokens, cost_usd, chunk_table, ranges,
    sealed_calls, sealed_parts, status, problem,
    CASE WHEN is_uncaught THEN coalesce(call, '') END AS uncaught,
    CASE WHEN NOT is_local THEN nullif(attributes ->> 'reflight.withheld', '') END AS withheld,
    kind NOT IN ('run', 'part') AS is_call,
    CASE WHEN kind = 'run' THEN attributes END AS attributes,
    CASE WHEN kind = 'run' OR (kind = 'llm' AND result <> '') THEN result END AS result,
    -- A refused request, or one that got no answer, has no usage to be unknown.
    kind = 'llm' AND (end_ns IS NULL OR http_status < 400 OR input_tokens IS NOT NULL) AS is_billed
FROM internal.spans
WHERE start_ns >= getvariable('since_ns') AND run_id IN (FROM touched);

-- The same order as Recording.calls.
UPDATE internal.spans s SET step = n.position
FROM (
    SELECT row, step,
        row_number() OVER (PARTITION BY run_id ORDER BY start_ns, part, coalesce(seq, 0), row) - 1 AS position
    FROM scope
    WHERE is_call
) n
WHERE s.rowid = n.row AND n.step IS DISTINCT FROM n.position;

DELETE FROM internal.runs WHERE run_id IN (FROM touched);

INSERT INTO internal.runs BY NAME
WITH roots AS (
    SELECT * FROM scope WHERE kind = 'run'
    QUALIFY row_number() OVER (PARTITION BY run_id ORDER BY row) = 1
), parts AS (
    SELECT run_id, part,
        max(sealed_calls) AS sealed,
        count(end_ns) FILTER (is_call) AS ended,
        bool_or(status = 'incomplete') AS gave_up
    FROM scope GROUP BY ALL
), strands AS (
    -- A strand's ids start at 0 and have no gaps, so a count tells whether a chunk was lost.
    SELECT run_id, chunk_table, r[2] // 1000000 AS strand, max(r[2] % 1000000) AS last
    FROM (SELECT run_id, chunk_table, unnest(ranges) AS r FROM scope) GROUP BY ALL
), held AS (
    SELECT run_id, chunk_table, id // 1000000 AS strand, count(*) AS chunks, max(id % 1000000) AS last
    FROM internal.chunks WHERE run_id IN (FROM touched) GROUP BY ALL
), short AS (
    SELECT run_id FROM parts WHERE ended < sealed OR gave_up
    UNION
    SELECT run_id FROM (SELECT run_id, unnest(sealed_parts) AS part FROM roots) listed
    ANTI JOIN (FROM parts WHERE sealed IS NOT NULL) p USING (run_id, part)
    UNION
    SELECT run_id FROM strands s LEFT JOIN held h USING (run_id, chunk_table, strand)
    WHERE coalesce(h.chunks, 0) <= greatest(s.last, h.last)
), totals AS (
    SELECT run_id,
        min(trace_id) AS trace_id,
        min(start_ns) AS start_ns,
        max(coalesce(end_ns, start_ns)) AS end_ns,
        count(*) FILTER (kind = 'llm') AS llm_calls,
        count(*) FILTER (kind = 'tool') AS tool_calls,
        CASE WHEN count(*) FILTER (is_billed AND input_tokens IS NULL) = 0 THEN sum(input_tokens) END AS input_tokens,
        CASE WHEN count(*) FILTER (is_billed AND output_tokens IS NULL) = 0 THEN sum(output_tokens) END AS output_tokens,
        CASE WHEN count(*) FILTER (is_billed AND cost_usd IS NULL) = 0 THEN round(sum(cost_usd), 12) END AS cost_usd,
        round(sum(cost_usd), 12) AS known_cost_usd,
        arg_max(result, start_ns) FILTER (kind = 'llm') AS last_text,
        list_sort(list(DISTINCT uncaught) FILTER (uncaught IS NOT NULL)) AS uncaught,
        arg_min(withheld, start_ns) AS withheld,
        bool_and(is_local) AS is_local,
        list(DISTINCT writer) AS writers,
        bool_or(writer IN (FROM live)) AS is_live
    FROM scope GROUP BY run_id
)
SELECT
    t.run_id,
    coalesce(r.trace_id, t.trace_id) AS trace_id,
    r.attributes ->> 'reflight.run.name' AS name,
    r.attributes ->> 'reflight.run.agent' AS agent,
    r.attributes ->> 'reflight.run.task' AS task,
    CASE
        WHEN r.end_ns IS NULL THEN CASE WHEN t.is_live THEN 'running' ELSE 'incomplete' END
        WHEN t.run_id IN (FROM short) THEN 'incomplete'
        WHEN r.status IN ('completed', 'error', 'killed') THEN r.status
        ELSE 'incomplete'
    END AS status,
    coalesce(r.start_ns, t.start_ns) AS start_ns,
    coalesce(r.end_ns, t.end_ns) AS end_ns,
    t.llm_calls, t.tool_calls, t.input_tokens, t.output_tokens, t.cost_usd, t.known_cost_usd,
    coalesce(r.result, t.last_text) AS final_text,
    r.attributes ->> 'reflight.run.forked_from' AS forked_from,
    TRY_CAST(r.attributes ->> 'reflight.run.exit_status' AS BIGINT) AS exit_status,
    coalesce(
        nullif(r.attributes ->> 'reflight.run.no_replay', ''),
        'it has no content: ' || t.withheld,
        'a replay would run these uncaught tools for real: ' || array_to_string(t.uncaught, ', ')
    ) AS no_replay_reason,
    r.attributes ->> 'reflight.run.source' AS source,
    r.attributes ->> 'reflight.run.batch' AS batch_id,
    TRY_CAST(r.attributes ->> 'reflight.run.attempt' AS BIGINT) AS attempt,
    r.problem AS error, t.is_local, t.writers
FROM totals t LEFT JOIN roots r USING (run_id)
ORDER BY start_ns;

-- Chunks that came only with copies of spans that the store already had.
DELETE FROM internal.chunks
WHERE run_id IN (FROM touched)
    AND split_part(chunk_table, '/', 1) NOT IN (FROM live)
    AND chunk_table NOT IN (SELECT chunk_table FROM scope WHERE chunk_table IS NOT NULL);

DROP TABLE scope;
