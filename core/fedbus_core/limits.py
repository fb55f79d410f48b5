"""The stated limits. Input past one of them is refused where it enters."""

KIB = 1024
MIB = 1024 * KIB

MODEL_BYTES = 1024 * MIB
ARRAYS = 64  # inputs and targets of one model
TENSORS = 20_000
METRICS = 128  # by name, in one update and in one round
CLASSES = 1024  # for precision, recall and F1
MATRIX_CLASSES = 40  # for a confusion matrix
OUTPUTS = 1024  # of a model, for its RMSE
JOBS = 8  # that train in a fleet at a time. As many queries may wait beside them.
SERVERS = 64
RELEASES = 32  # that a fleet offers at a time, of all its models together
TAGS = 16  # of one device
SCORED_TAGS = 64  # that a scoring gives the metrics of
DEVICE_METRICS = 8  # that a scoring keeps of each device
MOST_NAMED = 10  # devices in one warning
DEVICES_IN_ROUND = 100_000
REVOKED_NAMES_LENGTH = 1000  # characters, in one line of the audit trail
CHUNK_BYTES = 1000 * KIB  # the most data in one message
MESSAGE_BYTES = CHUNK_BYTES + 23 * KIB

ID_PATTERN = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}"
ID_RULE = "1 to 64 letters, digits, '_', '.' or '-', beginning with a letter or digit"
LARGEST_METRIC = 1e30
METRIC_NAME_LENGTH = 64
