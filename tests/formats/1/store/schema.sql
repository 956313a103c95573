CREATE TABLE default.events
(
    `run` String COMMENT 'empty for an event of no run' CODEC(ZSTD(3)),
    `ts` DateTime64(6, 'UTC'),
    `id` String,
    `kind` LowCardinality(String),
    `data` String COMMENT 'JSON' CODEC(ZSTD(3))
)
ENGINE = ReplacingMergeTree
PARTITION BY toDate(ts)
ORDER BY (run, ts, id)
SETTINGS index_granularity = 8192, auto_statistics_types = '', default_compression_codec = 'LZ4';

CREATE TABLE default.exchanges
(
    `run` String CODEC(ZSTD(3)),
    `ts` DateTime64(6, 'UTC') CODEC(Delta(8), ZSTD(1)),
    `id` String CODEC(ZSTD(1)),
    `version` UInt64 CODEC(Delta(8), ZSTD(1)),
    `exchange` String COMMENT 'JSON, without the bodies' CODEC(ZSTD(3)),
    `request_gaps` Array(String) CODEC(ZSTD(3)),
    `request_pieces` Array(FixedString(16)) CODEC(ZSTD(3)),
    `request_digest` FixedString(16),
    `response` String CODEC(ZSTD(3)),
    INDEX by_run run TYPE bloom_filter(0.001) GRANULARITY 1
)
ENGINE = ReplacingMergeTree(version)
PARTITION BY toDate(ts)
ORDER BY (run, ts, id)
SETTINGS index_granularity = 1024, min_compress_block_size = 1048576, max_compress_block_size = 4194304, auto_statistics_types = '', default_compression_codec = 'LZ4';

CREATE TABLE default.migrations
(
    `number` UInt32,
    `applied_at` DateTime('UTC') DEFAULT now()
)
ENGINE = ReplacingMergeTree
ORDER BY number
SETTINGS index_granularity = 8192, auto_statistics_types = '', default_compression_codec = 'LZ4';

CREATE TABLE default.news
(
    `at` DateTime64(6, 'UTC') DEFAULT now64(6) COMMENT 'by the server, whose clock all share',
    `writer` String,
    `version` UInt64 COMMENT 'it grows with each insert of its writer',
    `through` Int64 COMMENT 'the writer has read its journal up to this microsecond',
    `kind` LowCardinality(String),
    `run` String CODEC(ZSTD(1)),
    `ids` Array(String) CODEC(ZSTD(1))
)
ENGINE = MergeTree
PARTITION BY toDate(at)
ORDER BY at
TTL toDateTime(at) + toIntervalDay(1)
SETTINGS ttl_only_drop_parts = 1, index_granularity = 1024, auto_statistics_types = '', default_compression_codec = 'LZ4';

CREATE TABLE default.pieces
(
    `run` String CODEC(ZSTD(3)),
    `day` Date CODEC(ZSTD(1)),
    `hash` FixedString(16),
    `body` String CODEC(ZSTD(3)),
    `words` String COMMENT 'the decoded text, case-folded, for search' CODEC(ZSTD(3)),
    `quoted` Array(Tuple(
        UInt32,
        UInt32)) COMMENT 'the start and length of each JSON string of body that is searched in place, and so is not in words' CODEC(ZSTD(1)),
    INDEX by_run run TYPE bloom_filter(0.001) GRANULARITY 1
)
ENGINE = ReplacingMergeTree
PARTITION BY day
ORDER BY (run, hash)
SETTINGS index_granularity_bytes = 524288, index_granularity = 8192, auto_statistics_types = '', default_compression_codec = 'LZ4';

CREATE TABLE default.runs
(
    `id` String CODEC(ZSTD(1)),
    `version` UInt64 CODEC(ZSTD(1)),
    `ts` DateTime64(6, 'UTC') CODEC(ZSTD(1)),
    `status` LowCardinality(String) COMMENT 'as it stands from quiet_at on',
    `quiet_at` Nullable(DateTime64(6, 'UTC')) COMMENT 'until then, the run counts as running',
    `replay_of` String COMMENT 'empty unless the run is a replay' CODEC(ZSTD(1)),
    `tags` Map(String, String) CODEC(ZSTD(3)),
    `summary` String COMMENT 'JSON, as the API returns it' CODEC(ZSTD(3)),
    `cause` String COMMENT 'its signature' CODEC(ZSTD(1)),
    `tools` Array(Tuple(
        String,
        UInt32,
        UInt32,
        UInt32,
        UInt32,
        UInt32)) COMMENT 'name, calls, malformed, returned, failed, recovered' CODEC(ZSTD(1)),
    `attention` LowCardinality(String) COMMENT 'its kind; empty unless the run needs a person'
)
ENGINE = ReplacingMergeTree(version)
ORDER BY id
SETTINGS index_granularity = 256, auto_statistics_types = '', default_compression_codec = 'LZ4';

CREATE TABLE default.steps
(
    `run` String CODEC(ZSTD(3)),
    `ts` DateTime64(6, 'UTC') CODEC(Delta(8), ZSTD(1)),
    `id` String CODEC(ZSTD(1)),
    `version` UInt64 CODEC(Delta(8), ZSTD(1)),
    `kind` LowCardinality(String),
    `upstream` LowCardinality(String),
    `model` LowCardinality(String),
    `module` LowCardinality(String),
    `status` Nullable(UInt16),
    `error` LowCardinality(String),
    `latency_ms` Nullable(Float64),
    `first_token_ms` Nullable(Float64),
    `input_tokens` Nullable(UInt64),
    `output_tokens` Nullable(UInt64),
    `cost_usd` Nullable(Float64),
    `step` String COMMENT 'JSON, as the API returns it but for n' CODEC(ZSTD(3)),
    `words` String COMMENT 'the text of the reply, case-folded, for search' CODEC(ZSTD(3)),
    `ending` String COMMENT 'what the linker keeps; empty while the call is in flight' CODEC(ZSTD(1)),
    `facts` String COMMENT 'JSON: what its run is judged from, with the start of each tool result' CODEC(ZSTD(3)),
    `api` LowCardinality(String),
    `requested_model` LowCardinality(String),
    `setup` LowCardinality(String) COMMENT 'the id of its version' CODEC(ZSTD(1)),
    `tags` Map(String, String) CODEC(ZSTD(3)),
    `policy` LowCardinality(String) COMMENT 'its version; empty if there were no routes',
    `rule` LowCardinality(String) COMMENT 'empty unless a route took the call',
    `attempts` Array(Tuple(
        String,
        String,
        String,
        Nullable(Float64))) COMMENT 'of a routed call: target, model, error, latency_ms' CODEC(ZSTD(1)),
    INDEX by_id id TYPE bloom_filter(0.001) GRANULARITY 1,
    INDEX by_version version TYPE minmax GRANULARITY 1,
    INDEX by_run run TYPE bloom_filter(0.001) GRANULARITY 1
)
ENGINE = ReplacingMergeTree(version)
PARTITION BY toDate(ts)
ORDER BY (run, ts, id)
SETTINGS index_granularity = 2048, auto_statistics_types = '', default_compression_codec = 'LZ4';

CREATE TABLE default.terms
(
    `run` String CODEC(ZSTD(1)),
    `day` Date CODEC(ZSTD(1)),
    `terms` String COMMENT 'case-folded' CODEC(ZSTD(1)),
    INDEX by_letters terms TYPE ngrambf_v1(4, 16384, 1, 0) GRANULARITY 1
)
ENGINE = ReplacingMergeTree
PARTITION BY day
ORDER BY (run, cityHash64(terms))
SETTINGS index_granularity_bytes = 262144, index_granularity = 8192, auto_statistics_types = '', default_compression_codec = 'LZ4';

CREATE TABLE default.versions
(
    `day` Date CODEC(ZSTD(1)),
    `id` String CODEC(ZSTD(1)),
    `setup` String COMMENT 'JSON' CODEC(ZSTD(3))
)
ENGINE = ReplacingMergeTree
PARTITION BY day
ORDER BY id
SETTINGS index_granularity = 256, auto_statistics_types = '', default_compression_codec = 'LZ4';

CREATE VIEW default.messages_view
(
    `run` String,
    `step` String,
    `started_at` DateTime64(6, 'UTC'),
    `position` UInt32,
    `role` String,
    `text` String
)
AS SELECT
    n.run AS run,
    n.id AS step,
    n.ts AS started_at,
    toUInt32(n.position) AS position,
    n.one.1 AS role,
    p.text AS text
FROM
(
    SELECT
        run,
        lower(hex(substring(hash, 1, 8))) AS piece,
        if(isValidJSON(body), body, replaceAll(replaceRegexpAll(replaceRegexpAll(replaceAll(toValidUTF8(body), '\\\\', '\\u005c'), '(?i)\\\\u(d[89ab]..)\\\\u(d[c-f]..)', '\\\\P\\1\\\\P\\2'), '(?i)\\\\ud[89a-f]..', '\\\\ufffd'), '\\P', '\\u')) AS json,
        multiIf(NOT startsWith(json, '{'), json, JSONHas(json, 'content'), JSONExtractRaw(json, 'content'), JSONHas(json, 'parts'), JSONExtractRaw(json, 'parts'), JSONHas(json, 'output'), JSONExtractRaw(json, 'output'), JSONExtractRaw(json, 'text')) AS content,
        arrayMap(part -> multiIf(startsWith(part, '"'), JSONExtractString(part), JSONHas(part, 'text'), JSONExtractString(part, 'text'), JSONHas(part, 'functionResponse'), JSONExtractRaw(part, 'functionResponse', 'response'), JSONType(part, 'content') = 'String', JSONExtractString(part, 'content'), arrayStringConcat(arrayMap(x -> JSONExtractString(x, 'text'), JSONExtractArrayRaw(part, 'content')))), JSONExtractArrayRaw(content)) AS parts,
        if(startsWith(content, '"'), JSONExtractString(content), arrayStringConcat(arrayFilter(x -> (x != ''), parts), '\n')) AS text
    FROM default.pieces
) AS p
INNER JOIN
(
    SELECT
        run,
        id,
        ts,
        one,
        position
    FROM
    (
        SELECT
            run,
            id,
            ts,
            JSONExtract(facts, 'new', 'Array(Tuple(String, String))') AS new
        FROM default.steps
        FINAL
    )
    ARRAY JOIN
        new AS one,
        arrayEnumerate(new) AS position
) AS n ON (p.run = n.run) AND (p.piece = (n.one.2))
LIMIT 1 BY
    run,
    step,
    position
UNION ALL
SELECT
    s.run AS run,
    s.id AS step,
    s.ts AS started_at,
    toUInt32(JSONLength(s.facts, 'new') + 1) AS position,
    'assistant' AS role,
    JSONExtractString(s.step, 'text') AS text
FROM default.steps AS s
FINAL
WHERE (s.kind = 'model') AND (text != '');

CREATE VIEW default.runs_view
(
    `id` String,
    `started_at` DateTime64(6, 'UTC'),
    `duration_ms` Float64,
    `title` String,
    `status` String,
    `tags` Map(String, String),
    `replay_of` Nullable(String),
    `exit_code` Nullable(Int64),
    `passed` Nullable(Bool),
    `cause` Nullable(String),
    `cause_kind` Nullable(String),
    `cause_message` Nullable(String),
    `step_count` UInt64,
    `model_calls` UInt64,
    `tool_calls` UInt64,
    `models` Array(String),
    `input_tokens` Nullable(UInt64),
    `output_tokens` Nullable(UInt64),
    `cost_usd` Nullable(Float64)
)
AS SELECT
    r.id AS id,
    r.ts AS started_at,
    JSONExtractFloat(r.summary, 'duration_ms') AS duration_ms,
    JSONExtractString(r.summary, 'title') AS title,
    if(ifNull(r.quiet_at > now64(6), 0), 'running', CAST(r.status, 'String')) AS status,
    r.tags AS tags,
    nullIf(r.replay_of, '') AS replay_of,
    JSONExtract(r.summary, 'exit_code', 'Nullable(Int64)') AS exit_code,
    JSONExtract(r.summary, 'passed', 'Nullable(Bool)') AS passed,
    if((r.cause = '') OR ((status = 'running') AND (r.status = 'incomplete') AND (JSONExtractString(r.summary, 'cause', 'kind') = 'unanswered_call')), NULL, r.cause) AS cause,
    if(cause IS NULL, NULL, JSONExtractString(r.summary, 'cause', 'kind')) AS cause_kind,
    if(cause IS NULL, NULL, JSONExtractString(r.summary, 'cause', 'message')) AS cause_message,
    JSONExtractUInt(r.summary, 'step_count') AS step_count,
    JSONExtractUInt(r.summary, 'model_calls') AS model_calls,
    JSONExtractUInt(r.summary, 'tool_calls') AS tool_calls,
    JSONExtract(r.summary, 'models', 'Array(String)') AS models,
    JSONExtract(r.summary, 'usage', 'input_tokens', 'Nullable(UInt64)') AS input_tokens,
    JSONExtract(r.summary, 'usage', 'output_tokens', 'Nullable(UInt64)') AS output_tokens,
    JSONExtract(r.summary, 'cost_usd', 'Nullable(Float64)') AS cost_usd
FROM default.runs AS r
FINAL;

CREATE VIEW default.steps_view
(
    `id` String,
    `run` String,
    `started_at` DateTime64(6, 'UTC'),
    `kind` String,
    `parent` Nullable(String),
    `retry_of` Nullable(String),
    `module` Nullable(String),
    `tags` Map(String, String),
    `upstream` Nullable(String),
    `api` Nullable(String),
    `model` Nullable(String),
    `requested_model` Nullable(String),
    `version` Nullable(String),
    `route` Nullable(String),
    `tool` Nullable(String),
    `status` Nullable(UInt16),
    `error` Nullable(String),
    `error_message` Nullable(String),
    `replayed` Bool,
    `latency_ms` Nullable(Float64),
    `first_token_ms` Nullable(Float64),
    `input_tokens` Nullable(UInt64),
    `output_tokens` Nullable(UInt64),
    `cached_tokens` Nullable(UInt64),
    `cache_write_tokens` Nullable(UInt64),
    `reasoning_tokens` Nullable(UInt64),
    `cost_usd` Nullable(Float64),
    `finish_reason` Nullable(String),
    `text` String
)
AS SELECT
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
FROM default.steps AS s
FINAL;

CREATE VIEW default.tool_calls_view
(
    `run` String,
    `step` String,
    `started_at` DateTime64(6, 'UTC'),
    `position` UInt32,
    `name` String,
    `arguments` String,
    `result` Nullable(String),
    `error` Nullable(String)
)
AS SELECT
    c.run AS run,
    c.id AS step,
    c.ts AS started_at,
    toUInt32(c.position) AS position,
    JSONExtractString(c.one, 'name') AS name,
    JSONExtractRaw(c.one, 'arguments') AS arguments,
    JSONExtract(ifNull(r.result, ''), 'text', 'Nullable(String)') AS result,
    JSONExtract(ifNull(r.result, ''), 'error', 'Nullable(String)') AS error
FROM
(
    SELECT
        run,
        id,
        ts,
        one,
        position
    FROM
    (
        SELECT
            run,
            id,
            ts,
            JSONExtractArrayRaw(step, 'tool_calls') AS calls
        FROM default.steps
        FINAL
        WHERE error = ''
    )
    ARRAY JOIN
        calls AS one,
        arrayEnumerate(calls) AS position
) AS c
LEFT JOIN
(
    SELECT
        run,
        JSONExtractString(step, 'parent') AS asker,
        toUInt32(JSONExtractUInt(one, 'call') + 1) AS position,
        argMin(one, ts) AS result
    FROM
    (
        SELECT
            run,
            ts,
            step,
            arrayJoin(JSONExtractArrayRaw(facts, 'results')) AS one
        FROM default.steps
        FINAL
    )
    WHERE JSONHas(one, 'call')
    GROUP BY
        run,
        asker,
        position
) AS r ON (c.run = r.run) AND (c.id = r.asker) AND (c.position = r.position);
