// What a kernel stores in the fault word of one of its tests. Zero means no fault.
// Device code may include this.
#pragma once

#define DOCCC_FAULT_INDEX 1     // a gather or scatter index was out of range
#define DOCCC_FAULT_DIVISION 2  // an integer was divided by zero
#define DOCCC_FAULT_SIZES 3     // two sizes that the data decide differ
#define DOCCC_FAULT_CHECK 4     // a check that the model makes on its data failed
#define DOCCC_FAULT_BOUND 5     // a size that the data decide is past its bound

// An engine reports a fault as one number, from its kind and the number of the check that raised it.
#define DOCCC_FAULT_KINDS 16
#define DOCCC_FAULT_AT(kind, check) ((kind) + DOCCC_FAULT_KINDS * (check))
