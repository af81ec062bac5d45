"""Prints the Raspberry Pi AI Camera's results as JSON Lines. No IMX500 has run this yet.

python3 deploy/imx500.py NETWORK.rpk READING [N_LABELS] | edgefuse run ARTIFACT

Give N_LABELS for a detector whose outputs are boxes, scores and classes.
"""

import json
import sys

import numpy as np
from picamera2 import Picamera2
from picamera2.devices import IMX500

network, reading, *n_labels = sys.argv[1:]
imx500 = IMX500(network)  # it must come before the camera is opened
camera = Picamera2(imx500.camera_num)
camera.start()
while True:
    outputs = imx500.get_outputs(camera.capture_metadata())
    if outputs is None:  # the network is still loading, or it skipped this frame
        continue
    if n_labels:
        scores = np.zeros(int(n_labels[0]))  # each label's best
        np.maximum.at(scores, outputs[2].ravel().astype(int), outputs[1].ravel())
    else:
        scores = outputs[0].ravel()
    print(json.dumps({reading: scores.tolist()}), flush=True)
