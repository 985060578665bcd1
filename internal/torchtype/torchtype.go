// Package torchtype owns PyTorch's names for the element types.
package torchtype

import (
	"fmt"

	"github.com/moeckpt/moeckpt/tensor"
)

// names are attributes of the module torch. The newer dtypes have no storage class.
var names = [...]struct{ dtype, storage string }{
	tensor.BF16:   {"bfloat16", "BFloat16Storage"},
	tensor.F16:    {"float16", "HalfStorage"},
	tensor.F32:    {"float32", "FloatStorage"},
	tensor.F64:    {"float64", "DoubleStorage"},
	tensor.F8E4M3: {"float8_e4m3fn", ""},
	tensor.F8E5M2: {"float8_e5m2", ""},
	tensor.F8E8M0: {"float8_e8m0fnu", ""},
	tensor.Bool:   {"bool", "BoolStorage"},
	tensor.U8:     {"uint8", "ByteStorage"},
	tensor.I8:     {"int8", "CharStorage"},
	tensor.U16:    {"uint16", ""},
	tensor.I16:    {"int16", "ShortStorage"},
	tensor.U32:    {"uint32", ""},
	tensor.I32:    {"int32", "IntStorage"},
	tensor.U64:    {"uint64", ""},
	tensor.I64:    {"int64", "LongStorage"},
}

// Name returns a dtype's name in torch, such as "bfloat16".
func Name(d tensor.DType) string { return names[d].dtype }

// Storage returns the name of a dtype's storage class, or "" if it uses untyped storage.
func Storage(d tensor.DType) string { return names[d].storage }

// Parse returns the element type of a dtype or a storage class.
func Parse(module, name string) (tensor.DType, error) {
	if module == "torch" && name != "" {
		for d, n := range names {
			if name == n.dtype || name == n.storage {
				return tensor.DType(d), nil
			}
		}
	}
	return 0, fmt.Errorf("element type %.80q is not supported", module+"."+name)
}
