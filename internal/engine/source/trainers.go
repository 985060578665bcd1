package source

import (
	"fmt"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/moeckpt/moeckpt/internal/manifest"
	"github.com/moeckpt/moeckpt/internal/store"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/layouts/hf"
)

// This file knows the directories that trainers put around a checkpoint, so that a user can name any of them.

const trackerFile = "latest_checkpointed_iteration.txt"

// enterVerl goes down from a run of verl to its weights: global_step_N/actor, and for its Megatron
// backend dist_ckpt. Any other directory is returned as it is.
func enterVerl(dir layouts.Dir) layouts.Dir {
	if dir.Has(manifest.Name) || dir.Has("config.json") {
		return dir
	}
	if store.Exists(dir.Path(trackerFile)) {
		text, _ := store.ReadFile(dir.Path(trackerFile), 1<<10) // Megatron's reader explains a bad one.
		if step, err := strconv.Atoi(strings.TrimSpace(string(text))); err == nil && dir.Has(fmt.Sprint("global_step_", step)) {
			dir = dir.Sub(fmt.Sprint("global_step_", step))
		}
	}
	for _, inner := range []string{"actor", "dist_ckpt"} {
		if dir.Has(inner) && detect(dir, nil) == nil {
			dir = dir.Sub(inner)
		}
	}
	return dir
}

var swiftFolder = regexp.MustCompile(`^checkpoint-\d+$`)

// swiftExported reports whether dir is a save of ms-swift whose weights are only in Hugging Face's
// files. It has a tracker all the same, and an iteration with nothing but common.pt.
func swiftExported(dir layouts.Dir) bool {
	if !isSwift(dir) || !dir.Has(trackerFile) || !hf.Published.Detect(dir) {
		return false
	}
	return !slices.ContainsFunc(store.Names(dir.Path(".")), func(name string) bool {
		return iteration.MatchString(name) && !slices.Equal(store.Names(dir.Path(name)), []string{"common.pt"})
	})
}

func isSwift(dir layouts.Dir) bool {
	return dir.Has("config.json") && (dir.Has("args.json") || swiftFolder.MatchString(filepath.Base(store.Real(dir.Path(".")))))
}

// The search for checkpoints below a directory stays small, since that may be anything.
const (
	searchDepth = 2
	maxSearched = 200
	maxListed   = 12
)

// checkpointsBelow lists the checkpoints a level or two below dir.
func checkpointsBelow(dir layouts.Dir) (found []string) {
	searched := 0
	for level, folders := 0, []string{"."}; level < searchDepth; level++ {
		var next []string
		for _, folder := range folders {
			for _, name := range store.Names(dir.Path(folder)) {
				child := path.Join(folder, name)
				if searched == maxSearched || strings.HasPrefix(name, ".") || !store.IsDir(dir.Path(child)) || store.IsStaging(dir.Path(child)) {
					continue
				}
				if searched++; detect(enterVerl(dir.Sub(child)), nil) != nil {
					found = append(found, dir.Path(child))
				} else {
					next = append(next, child)
				}
			}
		}
		folders = next
	}
	if len(found) > maxListed {
		found = append(found[:maxListed], fmt.Sprintf("and %d more", len(found)-maxListed))
	}
	return found
}
