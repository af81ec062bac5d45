# Who is at the door? A Raspberry Pi 4 or 5, with everything on its CPU.
classes: [empty, person, pet]

signals:
  camera:
    kind: probabilities
    model: models/camera_int8.tflite   # int8 is the fastest form on a Pi's CPU
    reads: frame
    input: {mean: 127.5, std: 127.5}   # pixels 0 to 255 become -1 to 1
    threads: 2                         # leaves two cores for capture and the other signals
    timeout_ms: 200                    # a throttled board then answers without the camera
    max_age_s: 2                       # in a stream, an older frame no longer counts
    cost: {permission: camera, personal_data: true}   # shown in the lift table
  radar:
    kind: logits
    model: models/radar.onnx
    max_age_s: 2
  motion: {kind: category, max_age_s: 30}              # a PIR switch: true or false
  hour: {kind: category, period: 24, context: true, max_age_s: 3600}   # never enough alone

fusion:
  early_exit: 0.01   # the camera runs only when the cheap signals are not sure

decision:
  max_error: 0.05    # at most 5% of actions are wrong, whichever sensors are up
  spot_check: 0.02   # and 2% of them go to a person, so that drift shows
