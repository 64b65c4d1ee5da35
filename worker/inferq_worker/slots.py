from inferq.slots import Slots as Slots
