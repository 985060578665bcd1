package source

import (
	"path"
	"strings"

	"github.com/moeckpt/moeckpt/layouts"
)

// SavedBytes sums the files that were saved with the weights: not other iterations, nor what lies in
// the subdirectories of a Hugging Face model.
func (c *Checkpoint) SavedBytes() int64 {
	save := "."
	if len(c.Tensors) > 0 {
		if first, _, nested := strings.Cut(strings.TrimPrefix(c.Tensors[0].File.Name(), c.Path+"/"), "/"); nested && iteration.MatchString(first) {
			save = first
		}
	}
	return treeBytes(c.dir, save, !c.Format.Traits().Published)
}

func treeBytes(dir layouts.Dir, name string, descend bool) (total int64) {
	entries, _ := dir.List(name) // What cannot be listed is not counted.
	for _, entry := range entries {
		child := path.Join(name, entry.Name())
		if entry.IsDir() && descend {
			total += treeBytes(dir, child, true)
		} else if info, err := dir.Stat(child); err == nil && info.Mode().IsRegular() {
			total += info.Size()
		}
	}
	return total
}

// Problems lists what is doubtful or missing but did not stop the checkpoint from opening.
func (c *Checkpoint) Problems() []string {
	problems := append([]string{}, c.Warnings...)
	if err := c.Model.Require(); err != nil {
		problems = append(problems, c.WithAbsentModel(err).Error())
	}
	if _, err := ConfigOf(c.Model, c.BaseConfig); err != nil {
		problems = append(problems, err.Error())
	}
	if c.Mismatch != nil {
		problems = append(problems, c.Mismatch.Error())
	}
	return append(problems, replicaProblems(c.Model.Values)...)
}
