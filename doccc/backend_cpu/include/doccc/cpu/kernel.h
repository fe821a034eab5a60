// What generated kernels include.
#pragma once

#include "doccc/cpu/dot.h"
#include "doccc/cpu/doubles.h"
#include "doccc/cpu/few_queries.h"
#include "doccc/cpu/float8.h"
#include "doccc/cpu/functions.h"
#include "doccc/cpu/integers.h"
#include "doccc/cpu/model.h"
#include "doccc/cpu/multiply.h"
#include "doccc/cpu/narrow.h"
#include "doccc/cpu/packed.h"
#include "doccc/cpu/scan.h"
#include "doccc/cpu/sort.h"
#include "doccc/cpu/stacks.h"
#include "doccc/cpu/transpose.h"
