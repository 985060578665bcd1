package recording

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/formats/safetensors"
	"github.com/moeckpt/moeckpt/internal/store"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
	"github.com/moeckpt/moeckpt/verify/internal/rankview"
)

// CheckDestination reports whether writing to path would replace a file. Only a recording may be replaced,
// since its name is easily mistaken for that of a file of weights.
func CheckDestination(path string, subjects rankview.Pair) (replaces bool, err error) {
	dir, _ := filepath.Split(path)
	if _, err := store.Stat(dir + "."); err != nil {
		return false, fmt.Errorf("--dump %s: %w", path, err)
	}
	info, _ := store.Stat(path) // Writing reports whatever else is wrong with the path.
	switch {
	case info != nil && info.IsDir():
		return false, fmt.Errorf("--dump %s is a directory; name a file", path)
	case info == nil || !info.Mode().IsRegular() || info.Size() == 0:
		return false, nil
	case !isRecording(path) || holdsWeights(path, subjects):
		return false, fmt.Errorf("--dump %s: the file exists and is no recording, so it is not replaced; choose another name", path)
	}
	return true, nil
}

func isRecording(path string) bool {
	pool := store.NewPool()
	defer pool.Close()
	file, err := pool.Open(path)
	if err != nil {
		return false
	}
	header, err := safetensors.Read(file)
	return err == nil && slices.ContainsFunc(header.Tensors, func(v tensor.View) bool {
		return v.Name == "input_ids" || strings.HasSuffix(v.Name, ".moe.input")
	})
}

// holdsWeights reports whether a subject's tensors lie in the file, under whatever name.
func holdsWeights(path string, subjects rankview.Pair) bool {
	seen := map[string]bool{}
	for _, s := range subjects.Subjects() {
		for _, value := range s.Model.Values {
			for _, view := range shard.Views(value) {
				name := view.File.Name()
				if !seen[name] && store.Same(name, path) {
					return true
				}
				seen[name] = true
			}
		}
	}
	return false
}
