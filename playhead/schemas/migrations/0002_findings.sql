-- Steps stored before this lack the new columns until `playhead reindex` reads them again.

ALTER TABLE steps
    ADD COLUMN IF NOT EXISTS facts String COMMENT 'JSON: what its run is judged from, with the start of each tool result' CODEC(ZSTD(3)),
    ADD COLUMN IF NOT EXISTS api LowCardinality(String),
    ADD COLUMN IF NOT EXISTS requested_model LowCardinality(String),
    ADD COLUMN IF NOT EXISTS setup LowCardinality(String) COMMENT 'the id of its version' CODEC(ZSTD(1)),
    ADD COLUMN IF NOT EXISTS tags Map(String, String) CODEC(ZSTD(3));

ALTER TABLE runs
    ADD COLUMN IF NOT EXISTS cause String COMMENT 'its signature' CODEC(ZSTD(1)),
    ADD COLUMN IF NOT EXISTS tools Array(Tuple(String, UInt32, UInt32, UInt32, UInt32, UInt32))
        COMMENT 'name, calls, malformed, returned, failed, recovered' CODEC(ZSTD(1)),
    COMMENT COLUMN status 'as it stands from quiet_at on',
    COMMENT COLUMN quiet_at 'until then, the run counts as running';

-- Each system prompt with its tools: once for every day on which it was used, so that a day can expire whole.
CREATE TABLE IF NOT EXISTS versions (
    day Date CODEC(ZSTD(1)),
    id String CODEC(ZSTD(1)),
    setup String COMMENT 'JSON' CODEC(ZSTD(3))
) ENGINE = ReplacingMergeTree
PARTITION BY day
ORDER BY id
SETTINGS index_granularity = 256;
