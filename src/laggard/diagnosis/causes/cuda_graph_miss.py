from laggard.diagnosis.cause import Cause
from laggard.records.colours import DEVICES, Look

CAUSE = Cause(name="cuda_graph_miss", look=Look(DEVICES, 3), title="cuda_graph_miss", story="{time}", advice="")
