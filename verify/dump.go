package verify

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/formats/safetensors"
	"github.com/moeckpt/moeckpt/internal/files"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// checkDump reports whether Options.Dump would replace a file. It may replace only a recording, whose
// name is easily mistaken for that of a file of weights.
func (r *run) checkDump() (replaces bool, err error) {
	dir, _ := filepath.Split(r.Dump)
	if _, err := os.Stat(dir + "."); err != nil {
		return false, fmt.Errorf("--dump %s: %w", r.Dump, err)
	}
	info, _ := os.Stat(r.Dump) // Writing reports whatever else is wrong with the path.
	switch {
	case info != nil && info.IsDir():
		return false, fmt.Errorf("--dump %s is a directory; name a file", r.Dump)
	case info == nil || !info.Mode().IsRegular() || info.Size() == 0:
		return false, nil
	case !isRecording(r.Dump) || r.holdsWeights(r.Dump):
		return false, fmt.Errorf("--dump %s: the file exists and is no recording, so it is not replaced; choose another name", r.Dump)
	}
	return true, nil
}

func isRecording(path string) bool {
	pool := files.NewPool(os.O_RDONLY)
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
func (r *run) holdsWeights(path string) bool {
	seen := map[string]bool{}
	for _, s := range r.subjects() {
		for _, value := range s.Model.Values {
			for _, view := range shard.Views(value) {
				name := view.File.Name()
				if !seen[name] && files.Same(name, path) {
					return true
				}
				seen[name] = true
			}
		}
	}
	return false
}

// writeDump comes after every check, so that a run which failed never replaces a baseline.
func (r *run) writeDump() error {
	if r.Dump == "" {
		return nil
	}
	replaces, err := r.checkDump()
	switch {
	case err != nil:
		return err
	case r.dump == nil || replaces && !r.report.Passed:
		r.report.warnf("--dump %s was not written, because a check failed", r.Dump)
		return nil
	}
	return r.dump.write(r.Dump)
}
