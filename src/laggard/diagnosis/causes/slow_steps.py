from laggard.diagnosis.cause import Cause
from laggard.records.colours import DEVICES, Look

CAUSE = Cause(name="slow_steps", look=Look(DEVICES, 5), title="slow_steps", story="{time}", advice="")
