-- What keys, projects and end users have spent of their budgets. Neither a deletion of runs nor keep_days removes a row,
-- since that would refund the money. A row holds no text of a run, and only a digest of an end user's id.
CREATE TABLE IF NOT EXISTS spending (
    day Date,
    project LowCardinality(String),
    scope LowCardinality(String) COMMENT 'key, project or user; or instance, for a sign that the source is running',
    name String CODEC(ZSTD(1)),
    source String COMMENT 'an instance, with its total for the day, or one step that no instance counted' CODEC(ZSTD(1)),
    version UInt64,
    usd Float64,
    inexact_calls UInt64,
    reserved_usd Float64 COMMENT 'for the calls in flight at an instance',
    written_at DateTime64(6, 'UTC') DEFAULT now64(6) COMMENT 'by the server, whose clock all share',
    INDEX by_time written_at TYPE minmax GRANULARITY 1
) ENGINE = ReplacingMergeTree(version)
PARTITION BY toYYYYMM(day)
ORDER BY (day, project, scope, name, source)
TTL day + INTERVAL 35 DAY
SETTINGS ttl_only_drop_parts = 1, index_granularity = 1024;
