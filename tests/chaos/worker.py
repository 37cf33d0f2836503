"""The `semel` command, with the safeguard that $SABOTAGE names taken out first."""

import os
import re
from types import SimpleNamespace

from semel.cli import main
from semel.drivers import scripts
from semel.runtime.pipeline import Pipeline

# By the folder of a store: the condition of its commit, and the same without the token.
_FENCES = {
    "postgres": ("r.token = claim.token", "true"),
    "sqlite": ("token = ?", "? is not null"),
    "redis": ("fenced(commit)", "load(commit.key)"),
}
_COMMITS = {("sqlite", "commits"): "finish", ("redis", "effects"): "commit"}


def remove_the_fence():
    unfence_the_scripts()
    unfence_the_function()


def unfenced(store, text):
    fence, no_fence = _FENCES[store]
    assert text.count(fence) == 1, f"{fence!r} does not stand once in the commit of {store}"
    return text.replace(fence, no_fence)


def unfence_the_scripts():
    read = scripts.named_scripts

    def read_unfenced(path):
        found, store = read(path), path.parent.name
        if name := _COMMITS.get((store, path.stem)):
            found[name] = unfenced(store, found[name])
        return found

    scripts.named_scripts = read_unfenced  # in time: a store's modules are imported on first use


def unfence_the_function():
    """PostgreSQL's fence is in the database, so each worker replaces it there as it starts."""
    from semel.dedupe.postgres.store import PostgresStore

    migrate = PostgresStore.migrate

    async def migrate_and_unfence(store):
        await migrate(store)
        [function] = re.findall(r"(?s)function \S+\.finish\(.*?\$\$;", store.schema())
        await store.effects.execute(f"create or replace {unfenced('postgres', function)}", ())

    PostgresStore.migrate = migrate_and_unfence


def acknowledge_before_the_commit():
    handle = Pipeline.handle

    def hasty(pipeline, jobs):
        for job in jobs:
            job.source.finish(job)
            job.source = SimpleNamespace(finish=lambda job: None)
        handle(pipeline, jobs)

    Pipeline.handle = hasty


SABOTAGE = {"no-fence": remove_the_fence, "early-ack": acknowledge_before_the_commit}

if __name__ == "__main__":
    if name := os.environ["SABOTAGE"]:
        SABOTAGE[name]()
    main()
