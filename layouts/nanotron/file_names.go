package nanotron

import (
	"fmt"
	"path"
	"regexp"
	"strconv"
	"strings"
)

// rank is a place on one axis of the grid. The zero value is an axis that a file name leaves out.
type rank struct{ index, of int }

// fileName is what the path of a weight file says.
type fileName struct {
	parameter string
	// pp and tp are set for a sharded parameter, even on a grid of one rank. ep is set only for
	// experts that lie on several expert ranks.
	pp, tp, ep rank
	// doubled marks the style of format versions 1.2 and 1.3, which wrap a shard's name twice.
	doubled bool
}

func (n fileName) sharded() bool { return n.tp.of > 0 }

// shard numbers the parameter's shards, tensor ranks fastest.
func (n fileName) shard() rank {
	return rank{n.ep.index*n.tp.of + n.tp.index, max(n.ep.of, 1) * max(n.tp.of, 1)}
}

// withShard returns the name of another shard of the same parameter.
func (n fileName) withShard(index int) fileName {
	tp := max(n.tp.of, 1)
	n.ep.index, n.tp.index = index/tp, index%tp
	return n
}

// path returns the file's place in the checkpoint.
func (n fileName) path() string {
	dir, leaf := path.Split(weightsDir + "/" + strings.ReplaceAll(n.parameter, ".", "/"))
	name := "model_" + leaf
	if n.sharded() {
		if n.doubled {
			name = "model_" + name + ".safetensors"
		}
		name += fmt.Sprintf("_pp-rank-%d-of-%d_tp-rank-%d-of-%d", n.pp.index, n.pp.of, n.tp.index, n.tp.of)
	}
	if n.ep.of > 0 {
		name += fmt.Sprintf("_exp-rank-%d-of-%d", n.ep.index, n.ep.of)
	}
	return dir + name + ".safetensors"
}

const rankPattern = `-rank-(\d{1,6})-of-([1-9]\d{0,5})`

var filePattern = regexp.MustCompile(`^` + weightsDir + `/([^.]+/)model_(?:model_(\w+)\.safetensors|(\w+))` +
	`(?:_pp` + rankPattern + `_tp` + rankPattern + `(?:_exp` + rankPattern + `)?)?\.safetensors$`)

// parseFileName is the inverse of path.
func parseFileName(file string) (n fileName, ok bool) {
	match := filePattern.FindStringSubmatch(file)
	if match == nil {
		return n, false
	}
	n.parameter = strings.ReplaceAll(match[1], "/", ".") + match[2] + match[3]
	n.doubled = match[2] != ""
	for i, axis := range []*rank{&n.pp, &n.tp, &n.ep} {
		// An axis that is left out matches nothing, and stays zero.
		axis.index, _ = strconv.Atoi(match[4+2*i])
		axis.of, _ = strconv.Atoi(match[5+2*i])
		if axis.index >= max(axis.of, 1) {
			return n, false
		}
	}
	return n, n.path() == file
}
