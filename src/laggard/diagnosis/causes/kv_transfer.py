from laggard.diagnosis.cause import Cause
from laggard.records.colours import ROOM, Look

CAUSE = Cause(name="kv_transfer", look=Look(ROOM, 5), title="kv_transfer", story="{time}", advice="")
