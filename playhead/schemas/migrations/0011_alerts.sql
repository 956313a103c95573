-- What each alert has reported. It holds figures and links, but no text from a run.
CREATE TABLE IF NOT EXISTS alert_notices (
    project String COMMENT 'empty for an alert over all projects',
    alert String,
    number UInt64 COMMENT 'counts the notices of one alert',
    writer String COMMENT 'several instances may write one number at once; the earliest counts',
    ts DateTime64(6, 'UTC'),
    version UInt64,
    notice String COMMENT 'JSON' CODEC(ZSTD(3)),
    delivery String COMMENT 'JSON' CODEC(ZSTD(3))
) ENGINE = ReplacingMergeTree(version)
ORDER BY (project, alert, number, writer);
