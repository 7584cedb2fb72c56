from laggard.diagnosis.cause import Cause
from laggard.records.colours import DEVICES, Look

CAUSE = Cause(name="speculation_miss", look=Look(DEVICES, 4), title="speculation_miss", story="{time}", advice="")
