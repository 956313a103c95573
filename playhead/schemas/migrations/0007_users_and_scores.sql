-- ClickHouse fills these columns from the summary: when a row is inserted, and for an older row when it is read or merged.
ALTER TABLE runs
    ADD COLUMN IF NOT EXISTS user String DEFAULT JSONExtractString(summary, 'user') CODEC(ZSTD(1)),
    ADD COLUMN IF NOT EXISTS session String DEFAULT JSONExtractString(summary, 'session') CODEC(ZSTD(1)),
    ADD COLUMN IF NOT EXISTS passed Nullable(Bool) DEFAULT JSONExtract(summary, 'passed', 'Nullable(Bool)'),
    ADD COLUMN IF NOT EXISTS duration_ms Float64 DEFAULT JSONExtractFloat(summary, 'duration_ms'),
    ADD COLUMN IF NOT EXISTS cost_usd Nullable(Float64) DEFAULT JSONExtract(summary, 'cost_usd', 'Nullable(Float64)'),
    ADD COLUMN IF NOT EXISTS known_cost_usd Float64 DEFAULT JSONExtractFloat(summary, 'at_least', 'cost_usd'),
    ADD COLUMN IF NOT EXISTS known_input_tokens UInt64 DEFAULT JSONExtractUInt(summary, 'at_least', 'input_tokens'),
    ADD COLUMN IF NOT EXISTS known_output_tokens UInt64 DEFAULT JSONExtractUInt(summary, 'at_least', 'output_tokens');

-- A run has one user and one session, but its calls may name others. A deletion looks at those too.
ALTER TABLE steps
    ADD COLUMN IF NOT EXISTS user String DEFAULT JSONExtractString(step, 'user') CODEC(ZSTD(1)),
    ADD COLUMN IF NOT EXISTS session String DEFAULT JSONExtractString(step, 'session') CODEC(ZSTD(1));

-- The views of migration 5, each with the run's user and session added. A run that passed has no cause.

CREATE OR REPLACE VIEW runs_view AS
SELECT
    r.id AS id,
    r.ts AS started_at,
    r.duration_ms AS duration_ms,
    JSONExtractString(r.summary, 'title') AS title,
    if(ifNull(r.quiet_at > now64(6), 0), 'running', CAST(r.status, 'String')) AS status,
    r.tags AS tags,
    nullIf(r.replay_of, '') AS replay_of,
    JSONExtract(r.summary, 'exit_code', 'Nullable(Int64)') AS exit_code,
    r.passed AS passed,
    if(
        r.cause = '' OR ifNull(r.passed, false) OR status = 'running' AND r.status = 'incomplete'
            AND JSONExtractString(r.summary, 'cause', 'kind') = 'unanswered_call',
        NULL, r.cause
    ) AS cause,
    if(cause IS NULL, NULL, JSONExtractString(r.summary, 'cause', 'kind')) AS cause_kind,
    if(cause IS NULL, NULL, JSONExtractString(r.summary, 'cause', 'message')) AS cause_message,
    JSONExtractUInt(r.summary, 'step_count') AS step_count,
    JSONExtractUInt(r.summary, 'model_calls') AS model_calls,
    JSONExtractUInt(r.summary, 'tool_calls') AS tool_calls,
    JSONExtract(r.summary, 'models', 'Array(String)') AS models,
    JSONExtract(r.summary, 'usage', 'input_tokens', 'Nullable(UInt64)') AS input_tokens,
    JSONExtract(r.summary, 'usage', 'output_tokens', 'Nullable(UInt64)') AS output_tokens,
    r.cost_usd AS cost_usd,
    nullIf(r.user, '') AS user,
    nullIf(r.session, '') AS session
FROM runs AS r FINAL;

CREATE OR REPLACE VIEW steps_view AS
SELECT v.*, o.user AS user, o.session AS session
FROM (
    SELECT
        s.id AS id,
        s.run AS run,
        s.ts AS started_at,
        CAST(s.kind, 'String') AS kind,
        JSONExtract(s.step, 'parent', 'Nullable(String)') AS parent,
        JSONExtract(s.step, 'retry_of', 'Nullable(String)') AS retry_of,
        nullIf(CAST(s.module, 'String'), '') AS module,
        s.tags AS tags,
        nullIf(CAST(s.upstream, 'String'), '') AS upstream,
        nullIf(CAST(s.api, 'String'), '') AS api,
        nullIf(CAST(s.model, 'String'), '') AS model,
        nullIf(CAST(s.requested_model, 'String'), '') AS requested_model,
        nullIf(CAST(s.setup, 'String'), '') AS version,
        nullIf(CAST(s.rule, 'String'), '') AS route,
        JSONExtract(s.step, 'tool', 'name', 'Nullable(String)') AS tool,
        s.status AS status,
        nullIf(CAST(s.error, 'String'), '') AS error,
        JSONExtract(s.step, 'error', 'message', 'Nullable(String)') AS error_message,
        toBool(JSONExtractBool(s.step, 'replayed')) AS replayed,
        s.latency_ms AS latency_ms,
        s.first_token_ms AS first_token_ms,
        s.input_tokens AS input_tokens,
        s.output_tokens AS output_tokens,
        JSONExtract(s.step, 'usage', 'cached_tokens', 'Nullable(UInt64)') AS cached_tokens,
        JSONExtract(s.step, 'usage', 'cache_write_tokens', 'Nullable(UInt64)') AS cache_write_tokens,
        JSONExtract(s.step, 'usage', 'reasoning_tokens', 'Nullable(UInt64)') AS reasoning_tokens,
        s.cost_usd AS cost_usd,
        JSONExtract(s.step, 'finish_reason', 'Nullable(String)') AS finish_reason,
        JSONExtractString(s.step, 'text') AS text
    FROM steps AS s FINAL
) AS v
LEFT JOIN (SELECT id AS run_id, user, session FROM runs_view) AS o ON v.run = o.run_id;

CREATE OR REPLACE VIEW messages_view AS
SELECT v.*, o.user AS user, o.session AS session
FROM (
    SELECT n.run AS run, n.id AS step, n.ts AS started_at, toUInt32(n.position) AS position, n.one.1 AS role, p.text AS text
    FROM (
        SELECT
            run,
            lower(hex(substring(hash, 1, 8))) AS piece,
            -- ClickHouse reads nothing of JSON with a lone surrogate. Backslashes and whole pairs are set apart first.
            if(isValidJSON(body), body, replaceAll(
                replaceRegexpAll(
                    replaceRegexpAll(
                        replaceAll(toValidUTF8(body), '\\\\', '\\u005c'),
                        '(?i)\\\\u(d[89ab]..)\\\\u(d[c-f]..)', '\\\\P\\1\\\\P\\2'
                    ),
                    '(?i)\\\\ud[89a-f]..', '\\\\ufffd'
                ),
                '\\P', '\\u'
            )) AS json,
            multiIf(
                NOT startsWith(json, '{'), json,
                JSONHas(json, 'content'), JSONExtractRaw(json, 'content'),
                JSONHas(json, 'parts'), JSONExtractRaw(json, 'parts'),
                JSONHas(json, 'output'), JSONExtractRaw(json, 'output'),
                JSONExtractRaw(json, 'text')
            ) AS content,
            arrayMap(
                part -> multiIf(
                    startsWith(part, '"'), JSONExtractString(part),
                    JSONHas(part, 'text'), JSONExtractString(part, 'text'),
                    JSONHas(part, 'functionResponse'), JSONExtractRaw(part, 'functionResponse', 'response'),
                    JSONType(part, 'content') = 'String', JSONExtractString(part, 'content'),
                    arrayStringConcat(arrayMap(x -> JSONExtractString(x, 'text'), JSONExtractArrayRaw(part, 'content')))
                ),
                JSONExtractArrayRaw(content)
            ) AS parts,
            if(startsWith(content, '"'), JSONExtractString(content), arrayStringConcat(arrayFilter(x -> x != '', parts), '\n')) AS text
        FROM pieces
    ) AS p
    INNER JOIN (
        SELECT run, id, ts, one, position
        FROM (SELECT run, id, ts, JSONExtract(facts, 'new', 'Array(Tuple(String, String))') AS new FROM steps FINAL)
        ARRAY JOIN new AS one, arrayEnumerate(new) AS position
    ) AS n ON p.run = n.run AND p.piece = n.one.2
    LIMIT 1 BY run, step, position
    UNION ALL
    SELECT
        s.run AS run, s.id AS step, s.ts AS started_at, toUInt32(JSONLength(s.facts, 'new') + 1) AS position,
        'assistant' AS role, JSONExtractString(s.step, 'text') AS text
    FROM steps AS s FINAL
    WHERE s.kind = 'model' AND text != ''
) AS v
LEFT JOIN (SELECT id AS run_id, user, session FROM runs_view) AS o ON v.run = o.run_id;

CREATE OR REPLACE VIEW tool_calls_view AS
SELECT v.*, o.user AS user, o.session AS session
FROM (
    SELECT
        c.run AS run,
        c.id AS step,
        c.ts AS started_at,
        toUInt32(c.position) AS position,
        JSONExtractString(c.one, 'name') AS name,
        JSONExtractRaw(c.one, 'arguments') AS arguments,
        JSONExtract(ifNull(r.result, ''), 'text', 'Nullable(String)') AS result,
        JSONExtract(ifNull(r.result, ''), 'error', 'Nullable(String)') AS error
    FROM (
        SELECT run, id, ts, one, position
        FROM (SELECT run, id, ts, JSONExtractArrayRaw(step, 'tool_calls') AS calls FROM steps FINAL WHERE error = '')
        ARRAY JOIN calls AS one, arrayEnumerate(calls) AS position
    ) AS c
    LEFT JOIN (
        SELECT run, JSONExtractString(step, 'parent') AS asker, toUInt32(JSONExtractUInt(one, 'call') + 1) AS position,
            argMin(one, ts) AS result
        FROM (SELECT run, ts, step, arrayJoin(JSONExtractArrayRaw(facts, 'results')) AS one FROM steps FINAL)
        WHERE JSONHas(one, 'call')
        GROUP BY run, asker, position
    ) AS r ON c.run = r.run AND c.id = r.asker AND c.position = r.position
) AS v
LEFT JOIN (SELECT id AS run_id, user, session FROM runs_view) AS o ON v.run = o.run_id;

-- The current scores. Of the events with the same name and source, and for a person the same step, the latest decides.
-- An event leaves out the fields that have their default values.
CREATE OR REPLACE VIEW scores_view AS
SELECT v.*, o.user AS user, o.session AS session
FROM (
    SELECT
        run,
        name,
        source,
        JSONExtract(latest, 'step', 'Nullable(String)') AS step,
        JSONExtract(latest, 'ok', 'Nullable(Bool)') AS ok,
        JSONExtract(latest, 'value', 'Nullable(Float64)') AS value,
        JSONExtractString(latest, 'note') AS note,
        JSONExtract(latest, 'quotes', 'Array(String)') AS quotes,
        toBool(JSONExtractBool(latest, 'unsure')) AS unsure,
        toBool(
            source != 'person'
            AND max(source = 'person' AND step IS NULL AND ok IS NOT NULL) OVER (PARTITION BY run, name)
        ) AS overruled,
        scored_at
    FROM (
        SELECT
            run,
            ifNull(JSONExtract(data, 'name', 'Nullable(String)'), 'default') AS name,
            ifNull(JSONExtract(data, 'source', 'Nullable(String)'), 'person') AS source,
            if(source = 'person', JSONExtractString(data, 'step'), '') AS scored_step,
            argMax(data, (ts, id)) AS latest,
            max(ts) AS scored_at
        FROM events
        WHERE kind IN ('score', 'score_removed') AND run != ''
        GROUP BY run, name, source, scored_step
        HAVING argMax(kind, (ts, id)) = 'score'
    )
) AS v
LEFT JOIN (SELECT id AS run_id, user, session FROM runs_view) AS o ON v.run = o.run_id;
