from __future__ import annotations

import shlex
from pathlib import Path

import click

import edgefuse
from edgefuse.cli import options, show


@click.command("fit")
@click.argument("config")
@click.argument("data", nargs=-1)
@options.output
@click.option("--from", "old", metavar="OLD", help="Keep OLD's enrolled people and corrections.")
@click.option("--cache-dir", metavar="DIR", help="Keep models' outputs here, for the next fit.")
@click.option("--embed-models", is_flag=True, help="Put the models inside the artifact.")
@options.profile_file
def command(
    config: str,
    data: tuple[str, ...],
    output: str,
    old: str | None,
    cache_dir: str | None,
    embed_models: bool,
    profile: str | None,
) -> None:
    """Calibrate and fuse the signals, and write an artifact.

    DATA holds labelled rows that no model was trained on: any number of .npz, CSV or JSON Lines
    files, folders and audit logs. Without any the artifact is uncalibrated, and never acts.
    """
    from edgefuse.cli.inspect import show_rules, summary_table

    options.keep_inputs([output], config, *data, profile)
    replaced = edgefuse.Artifact.at(output)
    with show.progress() as progress:
        artifact = edgefuse.fit(
            config, *data, from_=old, cache_dir=cache_dir, profile=profile, progress=progress
        )
    options.keep_inputs([output], *(record.path for record in artifact.models.values()))
    # Whatever is written there while it fits is not to be lost.
    artifact.based_on.setdefault(Path(output).resolve(), replaced.id if replaced else None)
    size_kb = artifact.save(output, embed_models=embed_models).stat().st_size / 1000
    show.warn(artifact.report.warnings)
    if not artifact.calibrated:
        show.say(
            f"Wrote {output} ({size_kb:.1f} kB), uncalibrated: it asks and never acts. Run it with "
            "--log, answer with `edgefuse review` or `feedback`, then fit again on the log."
        )
        return
    show.say(f"Wrote {output} ({size_kb:.1f} kB), fitted on {artifact.report.n_rows:,} rows.")
    show_rules(artifact)
    show.table(summary_table(artifact))
    name = shlex.quote(output)
    show.say(
        f"\nNext, test it on other labelled rows, and then run it:\n"
        f"  edgefuse evaluate {name} ROWS --report report.html\n"
        f"  edgefuse run {name} --log audit.db\n"
        f"`edgefuse inspect {name}` says how it was fitted."
    )
