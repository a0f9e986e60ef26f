#include "epilogue.h"

void sparsecl::activate(Activation activation, Floats* values, i64 count) {
  with_activation(activation, [&](auto function) {
    for (i64 i = 0; i < count; i++) values[i] = function(values[i]);
  });
}
