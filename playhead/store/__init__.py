"""The store: ClickHouse, either embedded in the home or on a server.

The tables are defined in `schemas/migrations`:

| table       | one row for each                                                                                 |
|-------------|--------------------------------------------------------------------------------------------------|
| `pieces`    | message or tool of a request, per run and day, under the first 16 bytes of its SHA-256           |
| `terms`     | batch of words that are new to a run, for search                                                 |
| `exchanges` | call: the hashes of its request's pieces, the bytes between them, a digest of all, the response  |
| `steps`     | call, as it was read. Tool steps are assembled from these rows                                   |
| `events`    | event                                                                                            |
| `versions`  | system prompt with its tools, or MCP server's tool list, per day                                 |
| `runs`      | run: its summary, the signature of its cause, the passing runs behind that, and tool counts      |
| `spending`  | key, project or end user with a budget, per day and instance. Deleting runs leaves it alone      |
| `news`      | message from a recorder to the others on its server. It holds only ids and digests, for one day  |

Rows are never updated. When a call ends or a run changes, its row is written again with a higher `version`, and readers
take the latest one. Writing a batch twice therefore changes nothing.
"""
