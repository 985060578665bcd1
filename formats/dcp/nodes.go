package dcp

import raw "github.com/moeckpt/moeckpt/formats/internal/rawpickle"

// A pickle can refer to one value any number of times, so the work for each reference must be bounded.
const (
	maxNameSize   = 1024
	maxAttributes = 32
	maxSizeLength = 17 // one more than any valid rank, so that Shape.Check gives the message
)

// attribute returns an object's attribute, or a Missing node.
func attribute(object raw.Node, name string) raw.Node {
	_, _, state := object.Object()
	if size := state.Len(); state.Kind() == raw.Dict && size <= 2*maxAttributes {
		for i := 0; i < size; i += 2 {
			if string(state.At(i).Text()) == name {
				return state.At(i + 1)
			}
		}
	}
	return state.At(-1)
}

func eachEntry(dict raw.Node, visit func(key, value raw.Node) error) error {
	for i := 0; i < dict.Len(); i += 2 {
		if err := visit(dict.At(i), dict.At(i+1)); err != nil {
			return err
		}
	}
	return nil
}

func text(n raw.Node) ([]byte, bool) {
	if n.Kind() != raw.String || len(n.Text()) > maxNameSize {
		return nil, false
	}
	return n.Text(), true
}

// appendSize appends the numbers of a torch.Size, or of a plain tuple or list.
func appendSize(ints []int, n raw.Node) ([]int, bool) {
	if _, args, _ := n.Object(); args.Len() == 1 {
		n = args.At(0)
	}
	if n.Kind() != raw.Tuple && n.Kind() != raw.List {
		return ints, false
	}
	for i := range min(n.Len(), maxSizeLength) {
		value, ok := n.At(i).Int()
		if !ok {
			return ints, false
		}
		ints = append(ints, value)
	}
	return ints, true
}
