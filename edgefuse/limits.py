"""Limits on input, set well above real use. Input past one is refused before it is processed."""

MAX_CLASSES = 100_000
MAX_SIGNALS = 64
MAX_NESTING = 32
MAX_CONFIG_BYTES = 8 << 20
MAX_LINE_BYTES = 32 << 20  # a line of CSV or JSON Lines, or an MQTT message
MAX_LINE_VALUES, MAX_LINE_LISTS = 4_000_000, 1_000_000  # in one; a parsed list takes 100 bytes
MAX_MANIFEST_BYTES = 32 << 20
MAX_ARTIFACT_BYTES = 1 << 30  # after unpacking, embedded models included
MAX_METADATA_BYTES = 8 << 20  # a label file or description inside a model
MAX_MEDIA_BYTES = 256 << 20  # a picture or sound, encoded
MAX_PICTURE_PIXELS = 1 << 26  # 67 megapixels
MAX_SOUND_SAMPLES = 1 << 26  # of all channels, and again once resampled: 70 minutes at 16 kHz
MAX_SOUND_WINDOWS = 100_000
MAX_SAMPLE_RATE_HZ = 1_000_000
MAX_WAITING_SOUND_S = 600  # given to `update` and not yet decided on; older sound is dropped
MAX_MESSAGE_PIXELS = 1 << 24  # or samples, as decoded from MQTT: a board may have only 512 MB
MAX_SOURCES = 256  # in a sources file
MAX_MASKS = 100  # rectangles of one video source, each of which costs time on every frame
MAX_RECORDINGS = 200_000  # in a folder: one a minute for four months
MAX_SITES = 256  # named by messages; past it, the one longest silent loses its readings
MAX_WAITING_BYTES = 128 << 20  # of messages and live sound not yet read; newer input is dropped
