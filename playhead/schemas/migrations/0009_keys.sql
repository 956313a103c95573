-- A revocation is a row of its own, so no later insert of the same key can replace it.
CREATE TABLE IF NOT EXISTS access_keys (
    digest String COMMENT 'the SHA-256 of the secret',
    is_revoked Bool,
    record String COMMENT 'the key as JSON' CODEC(ZSTD(1))
) ENGINE = ReplacingMergeTree
ORDER BY (digest, is_revoked);
