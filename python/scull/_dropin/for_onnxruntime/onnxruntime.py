from scull._dropin import import_onnxruntime

import_onnxruntime()
