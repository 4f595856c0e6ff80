"""The exceptions, and the public names again."""

from scull.onnxruntime import *  # noqa: F403
from scull.onnxruntime._errors import EngineError as EngineError
from scull.onnxruntime._errors import EPFail as EPFail
from scull.onnxruntime._errors import Fail as Fail
from scull.onnxruntime._errors import InvalidArgument as InvalidArgument
from scull.onnxruntime._errors import InvalidGraph as InvalidGraph
from scull.onnxruntime._errors import InvalidProtobuf as InvalidProtobuf
from scull.onnxruntime._errors import ModelLoaded as ModelLoaded
from scull.onnxruntime._errors import NoModel as NoModel
from scull.onnxruntime._errors import NoSuchFile as NoSuchFile
from scull.onnxruntime._errors import NotImplemented as NotImplemented
from scull.onnxruntime._errors import RuntimeException as RuntimeException
