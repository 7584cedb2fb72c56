from laggard.diagnosis.cause import Cause
from laggard.records.colours import OTHER_REQUESTS, Look

CAUSE = Cause(name="sampling_cost", look=Look(OTHER_REQUESTS, 3), title="sampling_cost", story="{time}", advice="")
