from laggard.diagnosis.cause import Cause
from laggard.records.colours import ROOM, Look

CAUSE = Cause(name="lora_load", look=Look(ROOM, 4), title="lora_load", story="{time}", advice="")
