package hf

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
)

var repositoryName = regexp.MustCompile(`^[\w][\w.-]*/[\w][\w.-]*$`)

// Resolve turns a directory of the Hugging Face cache (models--org--name), or an org/name that is in
// the local cache, into the directory of its snapshot. Any other path is returned as it is.
// Nothing is downloaded.
func Resolve(path string) string {
	repository := path
	if _, err := os.Lstat(path); err != nil {
		name := strings.TrimSuffix(path, "/")
		if !repositoryName.MatchString(name) {
			return path
		}
		repository = filepath.Join(cacheDir(), "models--"+strings.ReplaceAll(name, "/", "--"))
	}
	if snapshot, ok := snapshotOf(repository); ok {
		return snapshot
	}
	return path
}

// cacheDir follows huggingface_hub's order of environment variables.
func cacheDir() string {
	for _, place := range [][2]string{
		{"HF_HUB_CACHE", ""}, {"HUGGINGFACE_HUB_CACHE", ""}, {"HF_HOME", "hub"},
		{"XDG_CACHE_HOME", "huggingface/hub"}, {"HOME", ".cache/huggingface/hub"},
	} {
		if root := os.Getenv(place[0]); root != "" {
			return filepath.Join(root, place[1])
		}
	}
	return ""
}

// snapshotOf returns the snapshot of the main branch, or else the only one.
func snapshotOf(repository string) (string, bool) {
	folder := filepath.Join(repository, "snapshots")
	snapshots, _ := os.ReadDir(folder)
	if _, err := os.Stat(filepath.Join(repository, configFile)); err == nil || len(snapshots) == 0 {
		return "", false
	}
	main, _ := os.ReadFile(filepath.Join(repository, "refs", "main"))
	for _, snapshot := range snapshots {
		if len(snapshots) == 1 || snapshot.Name() == strings.TrimSpace(string(main)) {
			return filepath.Join(folder, snapshot.Name()), true
		}
	}
	return "", false
}
