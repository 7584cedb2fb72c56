from laggard.diagnosis.cause import Cause
from laggard.records.colours import OUTSIDE, Look

CAUSE = Cause(name="output_buffering", look=Look(OUTSIDE, 4), title="output_buffering", story="{time}", advice="")
