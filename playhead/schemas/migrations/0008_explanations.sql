-- The cause of a run that a score has failed depends on other runs, so the recorder settles it after the summary is written.
ALTER TABLE runs
    ADD COLUMN IF NOT EXISTS opening String DEFAULT lower(hex(substring(SHA256(JSONExtractString(summary, 'title')), 1, 8)))
        COMMENT 'a digest of the opening request; empty if there is none' CODEC(ZSTD(1)),
    ADD COLUMN IF NOT EXISTS is_explained Bool DEFAULT false COMMENT 'whether the cause follows the answer to why the run failed',
    ADD COLUMN IF NOT EXISTS compared_with Array(String) COMMENT 'the passing runs behind that answer, apart from replays' CODEC(ZSTD(1));
