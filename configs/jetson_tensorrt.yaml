# Is this part good? An inspection line on a Jetson Orin, with NVIDIA's onnxruntime-gpu.
#
# Load with `--cache-dir DIR`, or TensorRT builds its engine again at every start.
classes: [good, defect]

signals:
  camera:
    kind: logits
    model: models/surface.onnx
    reads: frame
    input: {mean: [123.7, 116.3, 103.5], std: [58.4, 57.1, 57.4]}   # ImageNet's, by channel
    place:
      # A back end whose lower precision moves the outputs too far is skipped at load.
      - use: tensorrt
        options: {trt_fp16_enable: true, trt_dla_enable: true, trt_dla_core: 0}   # no DLA on a Nano
      - use: tensorrt
        options: {trt_fp16_enable: true}
      - cuda
    timeout_ms: 50
    required: true         # without a picture, it abstains
  weight:
    kind: scores           # one raw number, in grams off target
    range: [-50, 50]       # outside this the scale is faulty, and is ignored

decision:
  # With few defects, any threshold would ship them all. Say what each mistake costs.
  costs:
    ask: 1
    mistakes:
      defect: {good: 500}
      good: {defect: 2}
  checks: [guard_closed]   # a boolean reading; unless it is true, the action is `block`
  spot_check: 0.01
