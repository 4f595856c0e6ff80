from scull._dropin import import_paddle

import_paddle()
