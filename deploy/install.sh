#!/usr/bin/env bash
# Installs edgefuse as a service on Pi OS or JetPack 6. Run it again to upgrade, or to change the
# artifact; the settings and the audit log are kept.
#
#   sudo deploy/install.sh ARTIFACT [WHEEL...]
#
# On a Jetson, give NVIDIA's onnxruntime-gpu wheel as WHEEL.
set -euo pipefail
fail() { echo "install.sh: $1" >&2; exit 2; }
[[ -f ${1:-} ]] || fail "give the artifact to serve: sudo deploy/install.sh ARTIFACT [WHEEL...]"
[[ $EUID == 0 ]] || fail "run it with sudo."
deploy=$(dirname "$(realpath "$0")") artifact=$1 wanted=("${@:2}")
umask 022

apt-get update -qq
apt-get install -y -qq python3-venv libportaudio2
venv=(/usr/bin/python3 -m venv /opt/edgefuse) pip=(/opt/edgefuse/bin/pip install -q)
[[ ! -f /etc/nv_tegra_release ]] || wanted+=("numpy<2")  # which NVIDIA's build needs
if [[ $(dpkg --print-architecture) == armhf ]]; then
    # A Pi 4 or 5 runs 32-bit Pi OS on a 64-bit kernel, so pip would take it for aarch64 and ask
    # for wheels that do not exist. The packages are listed here instead.
    apt-get install -y -qq python3-{numpy,scipy,psutil,yaml,dateutil,pil,opencv,soundfile}
    "${venv[@]}" --system-site-packages
    "${pip[@]}" click rich paho-mqtt "${wanted[@]}"
    "${pip[@]}" --no-deps --only-binary :all: tflite-runtime \
        || echo "install.sh: this Python has no TFLite runtime, so no model can run here." >&2
    "${pip[@]}" --no-deps "$deploy/.."
else
    # Hailo's module and picamera2 come from apt, and are built for apt's numpy.
    if /usr/bin/python3 -I -c 'import importlib.util as u; exit(not (u.find_spec("hailo_platform") or u.find_spec("picamera2")))'; then
        venv+=(--system-site-packages)
        wanted+=("numpy==$(/usr/bin/python3 -I -c 'import numpy; print(numpy.__version__)')")
    fi
    "${venv[@]}"
    "${pip[@]}" "$deploy/..[all]" "${wanted[@]}"
fi

id edgefuse &> /dev/null || useradd --system --user-group --home-dir /var/lib/edgefuse --shell /usr/sbin/nologin edgefuse
for group in video audio render plugdev apex; do  # cameras, microphones, the GPU and the Coral
    if getent group "$group" > /dev/null; then usermod -aG "$group" edgefuse; fi
done

install -d -m 750 -g edgefuse /etc/edgefuse
[[ -f /etc/edgefuse/environment ]] || install -m 600 "$deploy/environment" /etc/edgefuse/
# The models go inside the artifact, since the service cannot read home folders.
/opt/edgefuse/bin/python -I -c '
import sys, edgefuse
try:
    edgefuse.Artifact.read(sys.argv[1]).save("/etc/edgefuse/current.efz", embed_models=True)
except edgefuse.EdgefuseError as error:
    sys.exit(f"install.sh: {error}")' "$artifact"

install -m 644 "$deploy/edgefuse.service" /etc/systemd/system/
systemctl enable edgefuse
if [[ -d /run/systemd/system ]]; then  # not while an image is being built
    systemctl daemon-reload
    systemctl restart edgefuse
fi
echo "Installed. Settings are in /etc/edgefuse/environment; follow its log with: journalctl -fu edgefuse"
