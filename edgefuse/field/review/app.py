"""The review page's server: its routes, and who may use them."""

from __future__ import annotations

import hmac
import io
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from edgefuse.errors import ConfigError, DataError, EdgefuseError, import_extra
from edgefuse.field.log import database
from edgefuse.field.log.database import LAST_ID
from edgefuse.field.loopback import is_loopback
from edgefuse.field.review.answers import Answers
from edgefuse.field.review.enrolment import gallery_readings
from edgefuse.field.review.gain import GainEstimate
from edgefuse.field.review.questions import read_decision, read_lists, read_question
from edgefuse.field.review.store import media_of
from edgefuse.limits import MAX_SOUND_SAMPLES

SECRET_VARIABLE = "EDGEFUSE_REVIEW_SECRET"
_LEAST_SECRET_CHARS = 16
_MOST_REQUEST_BYTES = 1 << 20
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "connect-src 'self'; img-src blob: data:; media-src blob:; frame-ancestors 'none'; "
    "base-uri 'none'; form-action 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def open_server(
    log: database.LogPath,
    artifact: Path | None = None,
    host: str = "127.0.0.1",
    port: int = 0,
    secret: str = "",
) -> Any:
    """Return a waitress server that is listening; its `run` serves the page."""
    is_strong = len(secret) >= _LEAST_SECRET_CHARS and secret.isascii() and secret.isprintable()
    if not is_strong and (secret or not is_loopback(host)):
        raise ConfigError(
            f"the page needs a secret of {_LEAST_SECRET_CHARS} or more ASCII characters to listen "
            f"on {host}. Set one with: export {SECRET_VARIABLE}=$(openssl rand -hex 16)"
        )
    app = make_app(log, artifact, secret)
    try:
        return import_extra("waitress", "review").create_server(
            app,
            host="127.0.0.1" if host == "localhost" else host,
            port=port,
            max_request_body_size=_MOST_REQUEST_BYTES,
        )
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot listen on {host}:{port}: {error}. Try another --port.") from None


def make_app(log: database.LogPath, artifact: Path | None = None, secret: str = "") -> Any:
    """Return the page as a WSGI application. Its files hold no data: all of that is under /api."""
    flask = import_extra("flask", "review")
    read_lists(log)  # so that a wrong log is refused at once
    app = flask.Flask(__name__)
    request = flask.request
    answers = Answers(log, artifact)
    gain = GainEstimate(log)

    @app.before_request
    def guard() -> Any:
        if request.endpoint in ("page", "static"):
            return None
        if secret and not _has_secret(request, secret):
            return {"error": "That is not the secret."}, 401
        if not secret and not _is_from_own_page(request):
            return {"error": "Only the review page itself, opened at localhost, may ask."}, 403
        return None

    @app.after_request
    def protect(response: Any) -> Any:
        response.headers.update(_HEADERS)
        return response

    @app.errorhandler(OSError)
    @app.errorhandler(EdgefuseError)
    def refuse(error: Exception) -> Any:
        return {"error": str(error)}, 400 if isinstance(error, DataError | ConfigError) else 503

    @app.get("/")
    def page() -> Any:
        return app.send_static_file("page.html")

    @app.get("/api/questions")
    def questions() -> Any:
        args = request.args
        return {"log": Path(log).name} | read_lists(
            log,
            args.getlist("skipped", int),
            _checked(args.get("shown", 0, int)),
            args.get("recent") == "actions",
            args.get("search", "").strip(),
            _checked(args.get("page", 0, int)),
        )

    @app.get("/api/questions/<int:id>")
    def question(id: int) -> Any:
        now = answers.artifact
        found = read_question(log, _checked(id), now.config.classes if now else ())
        return found | {"enrols": gallery_readings(now) if now else []}

    @app.get("/api/gain")
    def refit_gain() -> Any:
        return gain.latest()

    @app.get("/api/media/<int:id>")
    def media(id: int) -> Any:
        entry = read_decision(log, _checked(id))
        if "reading" in request.args:
            file = media_of(log, id, entry.rows[0].time).get(request.args["reading"])
            return flask.send_file(file) if file else ({"error": "It is no longer kept."}, 404)
        return flask.send_file(_recorded_part(Path(log).parent, entry.extras[0]), "audio/wav")

    @app.put("/api/answers/<int:id>")
    def answer(id: int) -> Any:
        try:
            given = request.get_json()
        except RecursionError:
            given = None
        if not isinstance(given, dict):
            raise DataError('expected {"label": ...}.')
        enrol, nobody = given.get("enrol") is True, given.get("nobody") is True
        label, seen_s = given.get("label"), given.get("seen_s")
        return {"answered_s": answers.answer(_checked(id), label, seen_s, enrol, nobody)}

    @app.delete("/api/answers/<int:id>")
    def undo(id: int) -> Any:
        answers.undo(id, request.args.get("answered_s", type=float))
        return {}

    return app


def _recorded_part(folder: Path, extras: dict[str, Any]) -> io.BytesIO:
    """Return the part of a recording that a row names, as WAV. Only sound is ever served."""
    soundfile = import_extra("soundfile", "media")
    part = io.BytesIO()
    if not (path := folder / extras.get("file", "")).is_file():
        raise DataError("the recording is no longer there.")
    try:
        with path.open("rb") as file, soundfile.SoundFile(file) as sound:
            start, end = (max(round(extras[k] * sound.samplerate), 0) for k in ("start_s", "end_s"))
            sound.seek(start)
            n_samples = min(abs(end - start), MAX_SOUND_SAMPLES // sound.channels)
            samples = sound.read(n_samples, "float32")
            soundfile.write(part, samples, sound.samplerate, format="WAV")
    except soundfile.LibsndfileError:
        raise DataError("the recording is damaged, or no longer has this part.") from None
    part.seek(0)
    return part


def _has_secret(request: Any, secret: str) -> bool:
    """It comes in a header. A cookie would also go to every other port of the same host."""
    given = request.headers.get("Authorization", "")
    return hmac.compare_digest(given.encode(), f"Bearer {secret}".encode())


def _is_from_own_page(request: Any) -> bool:
    """Refuse another site in the same browser, even one whose name it has pointed at this host."""
    origin = f"http://{request.host}"
    return (
        is_loopback(urlsplit(origin).hostname or "")
        and request.headers.get("Origin", origin) == origin
        and request.headers.get("Sec-Fetch-Site", "none") in ("same-origin", "none")
    )


def _checked(id: int) -> int:
    if not 0 <= id <= LAST_ID:
        raise DataError("that is not the id of a decision.")
    return id
