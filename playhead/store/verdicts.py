"""The SQL that pairs each evaluator's verdict on a run with a person's.

The verdict is compared with a person's verdict of the same name. If there is none, it is compared with the person's
unnamed verdict, which is what the review page gives.
"""

PERSONS_VERDICT = "source = 'person' AND step IS NULL AND ok IS NOT NULL"
EVALUATORS_VERDICT = "source = 'evaluator' AND ok IS NOT NULL"

PAIRED_VERDICTS = f"""(
    SELECT
        judged.run AS run, judged.name AS name, assumeNotNull(judged.ok) AS ok, judged.unsure AS unsure,
        judged.scored_at AS scored_at,
        coalesce(people.verdicts[judged.name], people.verdicts['default']) AS persons_ok
    FROM (SELECT * FROM scores_view WHERE {EVALUATORS_VERDICT}) AS judged
    LEFT JOIN (
        SELECT run, CAST(groupArray((name, ok)), 'Map(String, Nullable(Bool))') AS verdicts
        FROM scores_view WHERE {PERSONS_VERDICT} GROUP BY run
    ) AS people ON judged.run = people.run
)"""

TERMS = {
    "any": "1",
    "unsure": "unsure",
    "compared": "persons_ok IS NOT NULL",
    "agreed": "ok = persons_ok",
    "false_pass": "ok AND NOT persons_ok",
    "false_failure": "NOT ok AND persons_ok",
}
"""The kinds of paired verdicts. An evaluator's figures count them, and the list of runs filters by them."""
