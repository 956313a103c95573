-- The words that each run has used, each about once. A search reads these, and then only the runs that may match.
CREATE TABLE IF NOT EXISTS terms (
    run String CODEC(ZSTD(1)),
    day Date CODEC(ZSTD(1)),
    terms String COMMENT 'case-folded' CODEC(ZSTD(1)),
    INDEX by_letters terms TYPE ngrambf_v1(4, 16384, 1, 0) GRANULARITY 1
) ENGINE = ReplacingMergeTree
PARTITION BY day
ORDER BY (run, cityHash64(terms))
SETTINGS index_granularity_bytes = 262144;

INSERT INTO terms SELECT run, day, words FROM pieces;
INSERT INTO terms SELECT run, toDate(ts), words FROM steps;

ALTER TABLE pieces
    ADD COLUMN IF NOT EXISTS quoted Array(Tuple(UInt32, UInt32))
        COMMENT 'the start and length of each JSON string of body that is searched in place, and so is not in words'
        CODEC(ZSTD(1));
