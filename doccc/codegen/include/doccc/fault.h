// What a kernel stores in its call's fault word. Zero means no fault. Device code may include this.
#pragma once

#define DOCCC_FAULT_INDEX 1     // a gather or scatter index was out of range
#define DOCCC_FAULT_DIVISION 2  // an integer was divided by zero
#define DOCCC_FAULT_SIZES 3     // two sizes that the data decide differ
#define DOCCC_FAULT_CHECK 4     // a check that the model makes on its data failed
