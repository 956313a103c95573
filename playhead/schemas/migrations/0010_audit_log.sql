-- Who changed what. It has no `run` column, because neither deleting a run nor `keep_days` removes its rows.
CREATE TABLE IF NOT EXISTS audit_log (
    ts DateTime64(6, 'UTC'),
    id String,
    author String COMMENT 'the name of the key or the person' CODEC(ZSTD(1)),
    action LowCardinality(String),
    target String COMMENT 'the id of a run, or the name of a key' CODEC(ZSTD(1)),
    project LowCardinality(String),
    detail String CODEC(ZSTD(1))
) ENGINE = ReplacingMergeTree
PARTITION BY toYear(ts)
ORDER BY (ts, id);
