package rules

import "slices"

// rule says where the tensors that it matches are stored. Its steps apply in the order of its fields.
// Axes of tensors are always those of the logical tensor, and count from the end if negative.
type rule struct {
	at       position
	forms    []form
	renames  bool // the forms share their stored names
	optional bool
	carry    bool

	chunks    []quantity // the ratio of the parts that are split separately; nil for one part
	splits    []split
	cutAxis   int
	cutRatio  []quantity // nil unless each shard is cut into named parts
	transpose bool
	rank0     []axis // along these, only the first rank stores the tensor
}

// form is one of the patterns under `match`, or all those under `fuse`, with the stored names.
type form struct {
	logical []pattern // several if they are fused
	stored  []pattern // several if the shard is cut
}

// split divides an axis of a tensor among ranks: evenly, unless multiple or pad is set.
type split struct {
	axis     int
	over     []axis
	multiple quantity
	pad      quantity
	size     quantity // the length without padding, which reading cannot work out
	offset   *pattern // names the tensor that says where each shard starts
}

// quantity is a positive number, or the name of a parameter. The zero value is one left out.
type quantity struct {
	number int
	param  string
}

func (q quantity) given() bool { return q != quantity{} }

// hasExperts reports whether the rule divides whole experts among the ep ranks.
func (r *rule) hasExperts() bool { return r.forms[0].logical[0].expert != "" }

// stacksExperts reports whether a rank's experts share one tensor.
func (r *rule) stacksExperts() bool { return r.hasExperts() && r.forms[0].stored[0].expert == "" }

// varies returns the axes along which ranks hold different shards.
func (r *rule) varies() []axis {
	var axes []axis
	if r.hasExperts() {
		axes = append(axes, ep)
	}
	for _, s := range r.splits {
		axes = append(axes, s.over...)
	}
	return axes
}

// chunkAxis returns the axis along which chunks lie and fused tensors are joined.
func (r *rule) chunkAxis() int {
	if len(r.splits) == 0 {
		return 0
	}
	return r.splits[0].axis
}

func (r *rule) padded() bool {
	return slices.ContainsFunc(r.splits, func(s split) bool { return s.pad.given() })
}

// storedOn reports whether a rank stores the rule's tensors at all.
func (r *rule) storedOn(at rank) bool {
	return !slices.ContainsFunc(r.rank0, func(a axis) bool { return at[a] != 0 })
}
