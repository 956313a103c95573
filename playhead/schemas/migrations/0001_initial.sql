-- Every table replaces by key, so a batch that is written twice changes nothing.
-- Granules are small, so that reading one run reads few others.
-- Times are UTC. A step's day is the day on which its request arrived.

-- The messages and tools of request bodies: each once per run and day, so that a day can expire whole.
CREATE TABLE IF NOT EXISTS pieces (
    run String CODEC(ZSTD(3)),
    day Date CODEC(ZSTD(1)),
    hash FixedString(16),
    body String CODEC(ZSTD(3)),
    words String COMMENT 'the decoded text, case-folded, for search' CODEC(ZSTD(3))
) ENGINE = ReplacingMergeTree
PARTITION BY day
ORDER BY (run, hash)
SETTINGS index_granularity_bytes = 524288;

-- The truth about each call. Its request is request_gaps[1] + piece 1 + request_gaps[2] + ... + the last gap.
CREATE TABLE IF NOT EXISTS exchanges (
    run String CODEC(ZSTD(3)),
    ts DateTime64(6, 'UTC') CODEC(Delta, ZSTD(1)),
    id String CODEC(ZSTD(1)),
    version UInt64 CODEC(Delta, ZSTD(1)),
    exchange String COMMENT 'JSON, without the bodies' CODEC(ZSTD(3)),
    request_gaps Array(String) CODEC(ZSTD(3)),
    request_pieces Array(FixedString(16)) CODEC(ZSTD(3)),
    request_digest FixedString(16),
    response String CODEC(ZSTD(3))
) ENGINE = ReplacingMergeTree(version)
PARTITION BY toDate(ts)
ORDER BY (run, ts, id)
SETTINGS index_granularity = 1024, min_compress_block_size = 1048576, max_compress_block_size = 4194304;

CREATE TABLE IF NOT EXISTS events (
    run String COMMENT 'empty for an event of no run' CODEC(ZSTD(3)),
    ts DateTime64(6, 'UTC'),
    id String,
    kind LowCardinality(String),
    data String COMMENT 'JSON' CODEC(ZSTD(3))
) ENGINE = ReplacingMergeTree
PARTITION BY toDate(ts)
ORDER BY (run, ts, id);

-- What was read from each exchange. NULL is unknown.
CREATE TABLE IF NOT EXISTS steps (
    run String CODEC(ZSTD(3)),
    ts DateTime64(6, 'UTC') CODEC(Delta, ZSTD(1)),
    id String CODEC(ZSTD(1)),
    version UInt64 CODEC(Delta, ZSTD(1)),
    kind LowCardinality(String),
    upstream LowCardinality(String),
    model LowCardinality(String),
    module LowCardinality(String),
    status Nullable(UInt16),
    error LowCardinality(String),
    latency_ms Nullable(Float64),
    first_token_ms Nullable(Float64),
    input_tokens Nullable(UInt64),
    output_tokens Nullable(UInt64),
    cost_usd Nullable(Float64),
    step String COMMENT 'JSON, as the API returns it but for n' CODEC(ZSTD(3)),
    words String COMMENT 'the text of the reply, case-folded, for search' CODEC(ZSTD(3)),
    ending String COMMENT 'what the linker keeps; empty while the call is in flight' CODEC(ZSTD(1)),
    INDEX by_id id TYPE bloom_filter(0.001) GRANULARITY 1,
    INDEX by_version version TYPE minmax GRANULARITY 1
) ENGINE = ReplacingMergeTree(version)
PARTITION BY toDate(ts)
ORDER BY (run, ts, id)
SETTINGS index_granularity = 2048;

-- One summary per run, written anew whenever the run changes. Sums in a materialized view would count a batch twice.
CREATE TABLE IF NOT EXISTS runs (
    id String CODEC(ZSTD(1)),
    version UInt64 CODEC(ZSTD(1)),
    ts DateTime64(6, 'UTC') CODEC(ZSTD(1)),
    status LowCardinality(String),
    quiet_at Nullable(DateTime64(6, 'UTC')) COMMENT 'from then on, a running run counts as incomplete',
    replay_of String COMMENT 'empty unless the run is a replay' CODEC(ZSTD(1)),
    tags Map(String, String) CODEC(ZSTD(3)),
    summary String COMMENT 'JSON, as the API returns it' CODEC(ZSTD(3))
) ENGINE = ReplacingMergeTree(version)
ORDER BY id
SETTINGS index_granularity = 256;
