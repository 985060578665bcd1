package schemes

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/moeckpt/moeckpt/internal/pyjson"
	"github.com/moeckpt/moeckpt/tensor"
)

// Set holds the schemes that one checkpoint may use. Each tensor shows for itself which it does.
type Set []Scheme

var registered Set

// Register adds a format, with its usual settings. Call it from init.
func Register(s Scheme) { registered = append(registered, s) }

// All returns every format, with its usual settings. The caller must not change it.
func All() Set { return registered }

// FromConfig returns the schemes that a quantization_config describes, and refuses one that describes none.
func FromConfig(settings *pyjson.Object) (found Set, err error) {
	var names []string
	for _, format := range registered {
		if s, err := format.FromConfig(settings); err != nil {
			return nil, err
		} else if s != nil {
			found = append(found, s)
		}
		names = append(names, format.String())
	}
	if found == nil {
		return nil, fmt.Errorf("quant_method is %q; %s checkpoints cannot be read, only %s: use the model's unquantised weights",
			Method(settings), cmp.Or(strings.ToUpper(Method(settings)), "such"), strings.Join(names, " and "))
	}
	return found, nil
}

// Method returns the quant_method of a quantization_config.
func Method(settings *pyjson.Object) string {
	method, _ := settings.Value("quant_method").(string)
	return strings.ToLower(method)
}

// require refuses a setting that is given and is not the one value supported.
func require(settings *pyjson.Object, key, want string) error {
	if value := settings.Value(key); value != nil && value != want {
		return fmt.Errorf("%s is %s, which is not supported; want %q", key, pyjson.Show(value), want)
	}
	return nil
}

// Of returns the scheme of one matrix, or nil if it is not quantised. stored gives the type of a part,
// or 0 if there is none. Failing a scheme that fits, it returns one of which a part is there, so that
// the caller can say what is wrong.
func (set Set) Of(stored func(Part) tensor.DType) (nearest Scheme) {
	for _, s := range set {
		fits := true
		for _, part := range s.Parts() {
			dtype := stored(part)
			if fits = fits && part.Accepts(dtype); nearest == nil && dtype != 0 && part.Suffix != "" {
				nearest = s
			}
		}
		if fits {
			return s
		}
	}
	return nearest
}

// Parts returns the parts of all the schemes.
func (set Set) Parts() (parts []Part) {
	for _, s := range set {
		parts = append(parts, s.Parts()...)
	}
	return parts
}
