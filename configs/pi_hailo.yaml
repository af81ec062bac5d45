# Who is in the yard? A Raspberry Pi 5 with the AI HAT. No Hailo has run this yet.
#
# Fitting needs no Hailo: it runs the plain model. On the board, `sudo apt install hailo-all`
# (hailo-h10-all for the AI HAT+ 2), then check with `edgefuse doctor yard.efz`.
classes: [empty, person, pet]

signals:
  camera:
    kind: detections
    model: models/yolov8n.onnx       # the model that the .hef was compiled from
    reads: frame
    map: {pet: [cat, dog]}
    place:
      - use: hailo
        model: models/yolov8n.hef    # for this chip, with NMS; it takes plain pixels
      - cpu                # leave this out to fail at load if the HAT is not found
    timeout_ms: 500
    max_age_s: 2
  motion: {kind: category, max_age_s: 30}

decision:
  max_error: 0.05
  spot_check: 0.02
