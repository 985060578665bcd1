package nanotron

import (
	"fmt"
	"strconv"
	"strings"

	"github.com/moeckpt/moeckpt/tensor"
)

// A shard's metadata has these three keys. With any other, nanotron cannot load it on another grid.
const (
	versionKey = "version"
	shapeKey   = "unsharded_shape"
	pairsKey   = "local_global_slices_pairs"
)

// maxRecord bounds the length of a shape or a list of pairs. nanotron writes three pairs at most.
const maxRecord = 4096

// pair says that whole[global] = shard[local]. It is written LOCAL#GLOBAL, each side having a
// Python slice "start,stop,step" for each axis, joined by "|". Pairs are joined by ";".
type pair struct{ local, global tensor.Box }

// formatShape writes a Python tuple.
func formatShape(shape tensor.Shape) string {
	sizes := strings.ReplaceAll(strings.Trim(fmt.Sprint([]int(shape)), "[]"), " ", ", ")
	if len(shape) == 1 {
		sizes += ","
	}
	return "(" + sizes + ")"
}

// formatPairs writes pairs as nanotron does: with bounds on the axis that is cut only, and none
// for a piece that is the whole shard.
func formatPairs(pairs []pair, axis int) string {
	side := func(box tensor.Box, bounded bool) string {
		axes := make([]string, len(box.Start))
		for i := range axes {
			axes[i] = "None,None,None"
		}
		if bounded {
			axes[axis] = fmt.Sprintf("%d,%d,None", box.Start[axis], box.End(axis))
		}
		return strings.Join(axes, "|")
	}
	texts := make([]string, len(pairs))
	for i, p := range pairs {
		texts[i] = side(p.local, len(pairs) > 1) + "#" + side(p.global, true)
	}
	return strings.Join(texts, ";")
}

func parseShape(text string) (tensor.Shape, error) {
	if len(text) > maxRecord {
		return nil, fmt.Errorf("%s has %d characters; the limit is %d", shapeKey, len(text), maxRecord)
	}
	inner, ok := unwrap(text, "(")
	var shape tensor.Shape
	for field := range strings.SplitSeq(strings.TrimSuffix(inner, ","), ",") {
		size, isIndex := parseIndex(field)
		shape, ok = append(shape, size), ok && isIndex
	}
	if !ok {
		return nil, fmt.Errorf("%s is %q; want a tuple such as (64, 32)", shapeKey, text)
	}
	return shape, shape.Check()
}

// parsePairs reads the pairs of a shard of shape local within a parameter of shape whole.
func parsePairs(text string, local, whole tensor.Shape) ([]pair, error) {
	if len(text) > maxRecord {
		return nil, fmt.Errorf("%s has %d characters; the limit is %d", pairsKey, len(text), maxRecord)
	}
	var pairs []pair
	for field := range strings.SplitSeq(text, ";") {
		left, right, _ := strings.Cut(field, "#")
		from, fromOK := parseBox(left, local)
		to, toOK := parseBox(right, whole)
		if !fromOK || !toOK || !from.Size.Equal(to.Size) {
			return nil, fmt.Errorf("%s has %q; want LOCAL#GLOBAL, slices of one size and step 1 within shapes %v and %v",
				pairsKey, field, local, whole)
		}
		pairs = append(pairs, pair{from, to})
	}
	return pairs, nil
}

func parseBox(text string, shape tensor.Shape) (tensor.Box, bool) {
	axes := strings.Split(text, "|")
	box := tensor.Whole(shape)
	if len(axes) != len(shape) {
		return box, false
	}
	for axis, slice := range axes {
		bounds := []int{0, shape[axis], 1}
		fields := strings.Split(slice, ",")
		ok := len(fields) == len(bounds)
		for i := 0; ok && i < len(fields); i++ {
			if strings.TrimSpace(fields[i]) != "None" {
				bounds[i], ok = parseIndex(fields[i])
			}
		}
		if !ok || bounds[2] != 1 {
			return box, false
		}
		box = box.With(axis, bounds[0], bounds[1]-bounds[0])
	}
	return box, box.Inside(shape)
}

// parseIndex reads a number that is not negative, as Python or NumPy 2 prints it.
func parseIndex(text string) (int, bool) {
	digits, _ := unwrap(text, "np.int64(")
	n, err := strconv.Atoi(digits)
	return n, err == nil && n >= 0
}

// unwrap returns what stands between open and a closing parenthesis, or else the text itself.
func unwrap(text, open string) (string, bool) {
	text = strings.TrimSpace(text)
	if !strings.HasPrefix(text, open) || !strings.HasSuffix(text, ")") {
		return text, false
	}
	return text[len(open) : len(text)-1], true
}
