"""`edgefuse serve` against a real Mosquitto on loopback."""

import json
import os
import queue
import signal
import subprocess
import time
from collections import defaultdict
from contextlib import contextmanager

import numpy as np
import pytest

import edgefuse
from tests.field.helpers import rows_of
from tests.field.mosquitto import Mosquitto
from tests.helpers import EDGEFUSE, FUZZ_ROUNDS, cli, mutated, one_signal, problem, program
from tests.model_makers import onnx_slow

SURE = [20, 0, 0, 0]


class Peer:
    """A sensor board and a subscriber, in one."""

    def __init__(self, broker, **options):
        self.heard = {t: queue.SimpleQueue() for t in ("decisions", "errors", "alarms", "status")}
        self._client = broker.client(
            [f"edgefuse/{topic}" for topic in self.heard],
            lambda topic, payload: self.heard[topic.partition("/")[2]].put(payload.decode()),
            **options,
        )
        while self.heard["status"].get(timeout=30) != "online":
            pass

    def send(self, topic, message, **options):
        payload = message if isinstance(message, bytes) else json.dumps(message)
        self._client.publish(f"edgefuse/{topic}", payload, **options)

    def next(self, topic):
        return json.loads(self.heard[topic].get(timeout=20))

    def ask(self, topic, message):
        self.send(topic, message)
        return self.next("decisions")


@pytest.fixture
def broker(tmp_path):
    program("mosquitto")
    with Mosquitto(tmp_path) as running:
        yield running


@contextmanager
def serving(broker, artifact, *options, env=None):
    command = [*EDGEFUSE, "serve", *map(str, (artifact, "--port", broker.port, *options))]
    child = subprocess.Popen(command, stderr=subprocess.PIPE, env=os.environ | (env or {}))
    try:
        yield child
    finally:
        child.terminate()
        printed = child.communicate(timeout=20)[1].decode()
    assert (child.returncode, "Traceback" in printed) == (0, False), printed


def test_sensors_on_several_topics_fuse_and_feedback_is_recorded(broker, fitted, log):
    with serving(broker, fitted, "--log", log):
        peer = Peer(broker)
        assert set(peer.ask("readings/s0", SURE)["missing"]) == {"s1", "s2"}
        decision = peer.ask("readings", {"s1": SURE, "s2": SURE, "site": "dock"})
        assert (decision["label"], decision["missing"]) == ("c0", {})
        assert peer.ask("readings/s1", None)["missing"] == {"s1": "absent"}
        peer.send("feedback", {"id": decision["id"], "outcome": "corrected", "label": "c1"})
        peer.send("feedback", {"id": 999, "outcome": "confirmed"})
        assert "no decision with id 999" in peer.next("errors")["error"]
    assert peer.heard["status"].get(timeout=20) == "offline"
    assert rows_of(log, "site, true_label")[1] == {"site": "dock", "true_label": "c1"}


def test_drift_is_published(broker, fitted, log):
    with serving(broker, fitted, "--log", log):
        peer = Peer(broker)
        for _ in range(40):
            id = peer.ask("readings/s0", [3, 0, 0, 0])["id"]
            peer.send("feedback", {"id": id, "outcome": "corrected", "label": "c1"})
        assert peer.next("alarms")["observed"] == 0


def test_bad_messages_get_an_error_and_it_goes_on(broker, fitted, log):
    rng, pieces = np.random.default_rng(0), [b"null", b"[[", b"1e999", b"\xff", b'"\\ud800"', b"{}"]
    good = {
        "readings": json.dumps({"s0": SURE, "s1.quality": 0.5, "site": "a", "time": 5}).encode(),
        "readings/s1": json.dumps(SURE).encode(),
        "feedback": b'{"id": 1, "outcome": "corrected", "label": "c1"}',
    }
    with serving(broker, fitted, "--log", log):
        peer = Peer(broker)
        for topic, message, cause in (
            ("readings", b"{oops", "as JSON"),
            ("readings/s9", SURE, "unknown key 's9'"),
            ("readings/s0", [1, 2], "expected 4 numbers"),
            ("readings/s0", b"/etc/passwd.npy", "not a number or a list"),
        ):
            peer.send(topic, message)
            assert cause in peer.next("errors")["error"]
        for i in range(FUZZ_ROUNDS):
            for topic, message in good.items():
                peer.send(topic, mutated(message, rng, pieces))
            if i % 50 == 49:  # a broker drops what a subscriber is too far behind on
                peer.send("feedback", {"id": 10**9, "outcome": "stopped"})
                while str(10**9) not in peer.next("errors")["error"]:
                    pass
        peer.send("readings", {"s0": None, "s1": None, "s2": [0, 0, 20, 0]})
        while (decision := peer.next("decisions"))["label"] != "c2" or "s0" not in decision[
            "missing"
        ]:
            pass
        assert set(decision["missing"]) == {"s0", "s1"}


def test_it_outlives_a_broker_restart(broker, fitted):
    with serving(broker, fitted):
        Peer(broker).ask("readings/s0", SURE)
        broker.stop()
        broker.start()
        assert set(Peer(broker).ask("readings/s1", SURE)["missing"]) == {"s2"}


def test_sighup_swaps_the_artifact_without_losing_a_decision(broker, tmp_path):
    config, data = problem()
    path = edgefuse.fit(config).save(tmp_path / "a.efz")
    with serving(broker, path) as child:
        peer = Peer(broker)
        peer.ask("readings/s1", SURE)
        path.write_bytes(b"half a download")
        child.send_signal(signal.SIGHUP)
        assert "still running the old artifact" in peer.next("errors")["error"]
        assert not peer.ask("readings/s0", SURE)["calibrated"]
        edgefuse.fit(config, data).save(path)
        child.send_signal(signal.SIGHUP)
        deadline = time.monotonic() + 20
        while not (decision := peer.ask("readings/s0", SURE))["calibrated"]:
            assert time.monotonic() < deadline
        assert set(decision["missing"]) == {"s2"}


def test_a_slow_model_drops_stale_readings(broker, tmp_path):
    config = one_signal("logits", model=onnx_slow(tmp_path / "m.onnx", 2, 2, work=200))
    with serving(broker, edgefuse.fit(config).save(tmp_path / "a.efz")):
        peer, labels = Peer(broker), []
        for reading in [[5, 0]] * 199 + [[0, 5]]:
            peer.send("readings/x", reading)
        while "b" not in labels:
            labels.append(peer.next("decisions")["label"])
        assert len(labels) < 50


def test_readings_expire_and_retained_ones_are_ignored(broker, tmp_path):
    path = edgefuse.fit(one_signal("logits", max_age_s=0.5)).save(tmp_path / "a.efz")
    early = broker.client(["none"], print)
    early.publish("edgefuse/readings/x", "[5, 0]", 1, retain=True).wait_for_publish(5)
    with serving(broker, path, "--every", 0.05):
        peer, seen = Peer(broker), defaultdict(int)
        assert [peer.next("decisions")["missing"] for _ in range(5)] == [{"x": "absent"}] * 5
        peer.send("readings/x", [5, 0])
        while "expired" not in seen:
            seen[peer.next("decisions")["missing"].get("x")] += 1
        assert seen[None] > 0


def test_tls_and_a_password_from_the_environment(fitted, tmp_path, monkeypatch):
    key, cert, users = (tmp_path / name for name in ("key.pem", "cert.pem", "users"))
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    for command in (
        [program("openssl"), *request.split(), "-keyout", key, "-out", cert],
        [program("mosquitto_passwd"), "-c", "-b", users, "board", "secret"],
    ):
        subprocess.run(command, check=True, capture_output=True)

    def secure(client):
        client.tls_set(str(cert))
        client.username_pw_set("board", "secret")

    options = ("--host", "127.0.0.1", "--ca-file", cert)
    monkeypatch.setenv("EDGEFUSE_MQTT_USERNAME", "board")
    monkeypatch.setenv("EDGEFUSE_MQTT_PASSWORD", "wrong")
    with Mosquitto(tmp_path, f"certfile {cert}\nkeyfile {key}\npassword_file {users}") as broker:
        refused = cli("serve", fitted, "--port", broker.port, *options, status=2).stderr
        assert "refused the connection" in refused and "wrong" not in refused
        with serving(broker, fitted, *options, env={"EDGEFUSE_MQTT_PASSWORD": "secret"}):
            assert Peer(broker, secure=secure).ask("readings/s0", SURE)["label"] == "c0"


def test_a_password_never_leaves_the_board_unencrypted(monkeypatch):
    from edgefuse.field.service.broker import Broker

    monkeypatch.setenv("EDGEFUSE_MQTT_USERNAME", "board")
    monkeypatch.setenv("EDGEFUSE_MQTT_PASSWORD", "secret")
    with pytest.raises(edgefuse.ConfigError, match="unencrypted"):
        Broker("broker.invalid").client(print, print)  # only builds the client; nothing connects
