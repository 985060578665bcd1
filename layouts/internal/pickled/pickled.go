// Package pickled measures what a torch file holds beside its weights.
package pickled

import (
	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/tensor"
)

// TensorBytes adds up the tensors inside a value. It skips the containers in seen and adds those that
// it visits, since a pickle can hold one many times over, or inside itself.
func TensorBytes(value any, seen map[any]bool) (total int64) {
	for queue := []any{value}; len(queue) > 0; queue = queue[1:] {
		identity, inside := queue[0], []any(nil)
		switch v := queue[0].(type) {
		case tensor.View:
			total += v.Size()
		case pickle.Tuple:
			if len(v) > 0 {
				identity, inside = &v[0], v
			}
		case *pickle.List:
			inside = v.Items
		case *pickle.Dict, *pickle.Object:
			if dict, _ := pickle.AsDict(v); dict != nil && !seen[dict] {
				identity = dict
				for _, entry := range dict.Entries {
					inside = append(inside, entry.Value)
				}
			}
		}
		if len(inside) > 0 && !seen[identity] {
			seen[identity], queue = true, append(queue, inside...)
		}
	}
	return total
}
