-- What the recorders that share a server tell each other. It holds only ids and digests, and the embedded engine leaves it empty.
CREATE TABLE IF NOT EXISTS news (
    at DateTime64(6, 'UTC') DEFAULT now64(6) COMMENT 'by the server, whose clock all share',
    writer String,
    version UInt64 COMMENT 'it grows with each insert of its writer',
    through Int64 COMMENT 'the writer has read its journal up to this microsecond',
    kind LowCardinality(String),
    run String CODEC(ZSTD(1)),
    ids Array(String) CODEC(ZSTD(1))
) ENGINE = MergeTree
PARTITION BY toDate(at)
ORDER BY at
TTL toDateTime(at) + INTERVAL 1 DAY
SETTINGS ttl_only_drop_parts = 1, index_granularity = 1024;
