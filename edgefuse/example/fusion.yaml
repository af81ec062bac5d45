# Which shoulder exercise is the wearer of a smartwatch doing?
#
#   edgefuse fit fusion.yaml fit.npz -o watch.efz    calibrate the signals and bake one file
#   edgefuse run watch.efz test.npz                  decide, for people it has never seen
#   edgefuse evaluate watch.efz test.npz             score it, and see what each signal adds
#
# A row of data holds two readings, `accel` (in g) and `gyro` (in rad/s), each 128 samples by
# 3 axes at 50 Hz, and the true `label`. Its `group` is the wearer: rows of one group are not
# independent, so they stay together when rows are held out.
#
# To make this yours, change the classes and give each of your models a signal.
# Paths are relative to this file.

# Exactly one class is true at a time. List them in the order of the models' outputs.
classes:
  - pendulum
  - abduction
  - forward elevation
  - internal rotation
  - external rotation
  - trapezius extension
  - upright row

# Each signal is one source of evidence. If its reading is absent or its model fails, it is
# reported as missing and the others decide.
signals:
  accel_stats:
    model: accel_stats.onnx
    kind: logits              # what the model returns: here, class scores before a softmax
    reads: accel              # the reading it takes; by default, the signal's name

  accel_net:
    model: accel_net.tflite   # int8: pass plain floats, and they are quantised for you
    kind: probabilities       # this model ends in a softmax
    reads: accel              # signals may share a reading; fitting allows for the overlap

  gyro_net:
    model: gyro_net.tflite
    kind: probabilities
    reads: gyro

  both_net:                   # by far the slowest, and it needs both sensors
    model: both_net.onnx
    kind: logits
    reads:                    # several inputs, as `model input: reading`
      acceleration: accel     # `edgefuse inspect both_net.onnx` lists a model's inputs
      rotation: gyro

    # Other keys that a signal can have:
    # input: {mean: 0, std: 1}   # the model gets (reading - mean) / std
    # output: logits             # which output to use, if the model has several
    # place: [npu, gpu, cpu]     # run on the first that works; by default, the CPU
    # timeout_ms: 40             # an answer later than this counts as missing
    # required: true             # abstain when this signal is missing

decision:
  threshold: 0.9              # `act` at this confidence or above, otherwise `ask`
  # max_error: 0.1            # in place of threshold: the share of `act` that may be wrong
